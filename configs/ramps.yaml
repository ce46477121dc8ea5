# A fixed batch on a small GPT, against which docs/schedules.md compares batches that grow.
stop: 1.5M tokens
model: {name: gpt, args: {layers: 2, width: 96}}
data: {name: text, args: {context: 64, val_fraction: 0.005}}
batch: 16
optimizer: {name: adamw, lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0.1, no_decay: [bias, "*norm"], clip_norm: 1}
lr: {rule: root, reference_batch: 16, schedule: cosine, warmup: 60k tokens}
