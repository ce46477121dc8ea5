# A small GPT on the source of Python's standard library, as bytes, while the batch climbs from 8 to 64 sequences.
workers: 2
stop: 4M tokens
model: {name: gpt, args: {layers: 2, width: 128, heads: 4}}
data: {name: text, args: {context: 64}}  # add `path` for your own text or token ids
batch:
  ramp: {start: 8, end: 64, over: 3M tokens, multiple: 4}
  micro: 16
optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.99], weight_decay: 0.1, no_decay: [bias, "*norm"], clip_norm: 1.0}
lr: {rule: adam, reference_batch: 16, schedule: cosine, warmup: 200k tokens}
eval: {every: 1M tokens}
