# Written by resumer at each start. Edit your own config: this copy is replaced.
trainer: null
run_dir: run
seed: 7
device: auto
model: {}
data: {}
params: {}
train:
  epochs: null
  steps: 8
  batch_size: 1400
  micro_batch_size: 700
  workers: 0
  shuffle: true
  drop_last: false
  clip_grad_norm: null
  freeze: []
  amp:
    dtype: float16
    level: O1
  ema:
    decay: 0.999
  to_static: false
  shard_optimizer: false
  time_limit: null
optimizer:
  name: Adam
  learning_rate: 0.001
  groups: []
scheduler:
  name: CosineAnnealingWarmRestarts
  unit: step
  warmup: 1 step
  T_0: 2
  T_mult: 2
checkpoint:
  every: 5 min
  keep_last: 3
  keep_every: null
  keep_best: 1
  background: true
  mirror: null
validate:
  every: 2 steps
  batch_size: null
  monitor: loss
  mode: min
  patience: null
log:
  every: 3 steps
init:
  from: null
  state: weights
  skip: []
  rename: {}
resume:
  reinit: []
guard:
  on_nan: fail
callbacks: []
