# Run this with `vbtrain run config.yaml`. Any key can be overridden there: workers=3 lr.rule=linear
# `vbtrain schema` describes every key.
workers: 2            # processes on this host
exact: true           # the same bits on any number of workers, through any crash
# output: runs/first  # default: runs/<config name>-<date and time>
# stop: 10 epochs     # default: the end of the trace

model:
  name: cnn           # mlp, cnn, resnet20, gpt, a torchvision name, or file.py:function
data:
  name: digits        # mnist, fashion-mnist, cifar10, cifar100, image-folder, text, or file.py:function
batch:
  trace: trace.csv    # the batch size of every step; or `size: 128`
  micro: auto         # the most samples in one forward pass; auto takes as many as fit the memory
optimizer:
  name: sgd           # any torch.optim name, with its arguments below
  lr: 0.03            # valid at the first batch size
  momentum: 0.9
  weight_decay: 5e-4
lr:
  rule: root          # how the rate follows the batch: constant, linear, root, linear-momentum, adascale, adam
  schedule: cosine
  warmup: 1 epoch
checkpoint: {every: auto, keep: 3}   # auto: as often as costs 2% of the time; or like `500 steps`
eval: {every: 5 epochs}
