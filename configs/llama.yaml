# Pre-trains a tiny Llama on the bytes of this repository's code and manual. Needs the extra `lm`.
exact: true
workers: 2
model:
  name: causal-lm
  args:
    config: {model_type: llama, num_hidden_layers: 2, hidden_size: 96, intermediate_size: 256, num_attention_heads: 4}
data:
  name: documents
  args:
    tokenizer: bytes
    context: 128
    pack: true
    val_fraction: 0.07
    sources:
      - {name: code, path: ../vbtrain, pattern: "*.py", weight: 0.8}
      - {name: prose, path: ../docs, pattern: "*.md", weight: 0.2}
batch:
  ramp: {start: 2048 tokens, end: 4096 tokens, over: 300k tokens}
  micro: 1024 tokens
stop: 600k tokens
optimizer: {name: muon, lr: 0.005, weight_decay: 0.1, no_decay: "*norm", clip_norm: 1}
lr: {rule: root, scale_decay: true, schedule: wsd, warmup: 30k tokens, decay: 150k tokens, floor: 0.1}
eval: {every: 200k tokens}
