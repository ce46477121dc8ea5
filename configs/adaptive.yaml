# The CNN of fashion-mnist.yaml, with a batch that follows the gradient noise scale.
workers: 2
stop: 8 epochs
model: {name: cnn}
data: {name: fashion-mnist}
batch: {adaptive: {min: 128, max: 4096}, micro: 64}
optimizer: {name: sgd, lr: 0.03, momentum: 0.9, weight_decay: 5e-4}
lr: {rule: adascale, clock: samples, reference_batch: 128, schedule: cosine, warmup: 0.5 epochs}
