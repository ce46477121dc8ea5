# A small GPT on Python's standard library, on four replicas that meet once in a round. docs/diloco.md has the keys.
workers: 4
stop: 1200 steps
model: {name: gpt, args: {layers: 2, width: 96}}
data: {name: text, args: {context: 64, val_fraction: 0.005}}
batch: {size: 32, micro: 8}
optimizer: {name: adamw, lr: 3e-3, weight_decay: 0.1, no_decay: [bias, "*norm"], clip_norm: 1}
lr: {schedule: cosine, warmup: 30 steps}
sync: {diloco: {bits: 4}}
