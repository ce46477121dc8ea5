# Two local peers on the digits. The run prints the command with which more can join, at any time.
workers: 2
exact: true
model: {name: cnn}
data: {name: digits}
batch: {trace: ../traces/uneven.csv, micro: 32}
optimizer: {name: sgd, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
lr: {rule: root, schedule: cosine, warmup: 1 epoch}
eval: {every: 5 epochs}
sync: {backend: dht, swarm: digits}
