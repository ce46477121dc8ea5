# Distils GPT-2 into distilgpt2, on the text of this manual (Hinton et al. 2015). Needs the extra `lm`.
#   vbtrain run examples/distillation/config.yaml output=runs/distilled && vbtrain export runs/distilled student
model:
  name: task.py:model
  args: {student: distilbert/distilgpt2, teacher: openai-community/gpt2}
  freeze: [teacher]
  save_frozen: false  # keeps the teacher out of checkpoints
data:
  name: documents
  args: {path: ../../docs, pattern: "*.md", tokenizer: distilbert/distilgpt2, context: 64, val_fraction: 0.03}
loss: task.py:loss
batch:
  ramp: {start: 256 tokens, end: 1024 tokens, over: 8k tokens}
  micro: 256 tokens
stop: 12k tokens
optimizer: {name: adamw, lr: 5e-5, no_decay: [bias, "ln_*"], clip_norm: 1}
lr: {schedule: linear}
