# Fine-tunes distilgpt2 on two workers, each holding half of AdamW's state. Needs the extra `examples`.
# Load the result with model.load_state_dict(safetensors.torch.load_file("RUN/model.safetensors")).
workers: 2
loss: task.py:loss
model: {name: task.py:model}
data: {name: task.py:data, collate: task.py:collate}
batch:
  ramp: {start: 4, end: 16, over: 24 steps}
  micro: 4
optimizer: {name: adamw, lr: 5e-5, no_decay: [bias, "ln_*"], clip_norm: 1.0, shards: all}
lr: {rule: adam, schedule: linear, warmup: 2}
eval: {every: 8}
