# Written by resumer at each start. Edit your own config: this copy is replaced.
run_dir: own-loop
seed: 3
train:
  epochs: null
  steps: 10
  clip_grad_norm: null
  amp: null
  ema: null
  time_limit: null
scheduler:
  unit: step
checkpoint:
  every: 5 min
  keep_last: 3
  keep_every: null
  keep_best: 1
  background: true
  mirror: null
validate:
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
