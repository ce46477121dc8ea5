# Teaches SmolLM2 to answer in the style of 80 chats that a formula made. Needs the extra `lm`.
#   vbtrain run configs/chat-lora.yaml output=runs/chat && vbtrain export runs/chat adapter
exact: true
model:
  name: causal-lm
  args: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {rank: 8}
data:
  name: chat
  args: {path: data/numerals.jsonl, context: 256, val_fraction: 0.1}
batch:
  ramp: {start: 32 tokens, end: 128 tokens, over: 1k tokens}  # of the answers, which the loss counts
  micro: 256 tokens                                           # with prompts and padding
stop: 2 epochs
optimizer: {name: adamw, lr: 5e-4, weight_decay: 0, clip_norm: 1}
lr: {rule: root, schedule: cosine, warmup: 100 tokens, floor: 0.1}
