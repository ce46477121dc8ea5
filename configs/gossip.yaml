# Eight workers on a ring, which send each other one bit for each weight. docs/gossip.md helps to pick an operator.
workers: 8
stop: 5 epochs
model: {name: mlp, args: {hidden: 256}}
data: {name: fashion-mnist}
batch: {size: 256, micro: 32}
optimizer: {name: sgd, lr: 0.1, momentum: 0.9}
lr: {schedule: cosine}
sync:
  backend: gossip
  algorithm: choco
  compressor: {name: sign}
  topology: ring
