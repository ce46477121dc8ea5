# Fine-tunes a timm model with mixup and class weights. Needs the extras `examples` and `mlflow`.
#   vbtrain run examples/finetune/config.yaml output=runs/finetune
#   vbtrain eval runs/finetune/checkpoints/best --split test
model: task.py:model
data: task.py:data
loss: task.py:loss
metrics: task.py:metrics
batch: {ramp: {start: 32, end: 64, over: 4 epochs}, micro: 64}
stop: 20 epochs
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05}
lr: {schedule: wsd, warmup: 1 epoch, decay: 5 epochs, floor: 0.1}
callbacks:
  - {name: ema, args: {half_life: 500 samples}}
  - {name: early-stop, args: {metric: val_f1, patience: 3}}
checkpoint: {best: val_f1}
log: {mlflow: {experiment: digits}}
