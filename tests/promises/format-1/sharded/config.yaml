# Written by resumer at each start. Edit your own config: this copy is replaced.
trainer: null
run_dir: sharded
seed: 3
device: auto
model: {}
data: {}
params: {}
train:
  epochs: null
  steps: 10
  batch_size: 8
  micro_batch_size: null
  workers: 0
  shuffle: true
  drop_last: false
  clip_grad_norm: null
  freeze: []
  amp: null
  ema: null
  to_static: false
  shard_optimizer: true
  time_limit: null
optimizer:
  name: Adam
  learning_rate: 0.05
  groups: []
scheduler:
  name: null
  unit: step
  warmup: 0 steps
checkpoint:
  every: 5 min
  keep_last: 3
  keep_every: null
  keep_best: 1
  background: true
  mirror: null
validate:
  every: 1 epoch
  batch_size: null
  monitor: loss
  mode: min
  patience: null
log:
  every: 2 steps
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
