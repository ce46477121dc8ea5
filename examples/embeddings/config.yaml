# Trains a sentence-transformers model with in-batch negatives. Needs the extra `examples`.
# The loss compares every pair of a batch, while the model runs on 32 pairs at a time.
#   vbtrain run examples/embeddings/config.yaml output=runs/embeddings
model:
  name: task.py:model
  args: {name: sentence-transformers/all-MiniLM-L6-v2}
data: task.py:data
loss: task.py:loss
batch:
  ramp: {start: 64, end: 512, over: 1 epoch}
  micro: 32
stop: 2 epochs
optimizer: {name: adamw, lr: 5e-5, no_decay: [bias, LayerNorm], clip_norm: 1}
lr: {schedule: linear}
