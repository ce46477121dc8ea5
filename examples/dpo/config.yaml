# Teaches a chat model to prefer short answers, by direct preference optimisation (Rafailov et al. 2023).
# Needs the extra `lm`. For your own pairs, set data.args.path.
#   vbtrain run examples/dpo/config.yaml output=runs/dpo && vbtrain export runs/dpo adapter
model:
  name: causal-lm
  args: {pretrained: &model HuggingFaceTB/SmolLM2-135M-Instruct}
  lora: {rank: 8}
data:
  name: task.py:data
  args: {tokenizer: *model}
  collate: task.py:collate
loss: task.py:loss
batch:
  ramp: {start: 4, end: 12, over: 1 epoch}
  micro: 4
stop: 1 epoch
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0, clip_norm: 1}
lr: {schedule: linear}
