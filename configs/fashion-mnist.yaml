# Two convolutions on Fashion-MNIST, while the batch climbs from 64 to 384.
# The files come from Debian's package dataset-fashion-mnist if it is installed, and are downloaded if not.
workers: 2
stop: 8 epochs
model: {name: cnn}
data: {name: fashion-mnist}
batch: {trace: ../traces/ramp.csv, micro: 64, trace_end: hold}
optimizer: {name: sgd, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
lr: {rule: root, reference_batch: 128, schedule: cosine, warmup: 0.5 epochs}
