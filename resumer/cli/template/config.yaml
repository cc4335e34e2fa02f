trainer: trainer.py:Spirals
run_dir: runs/spirals

model: {width: 64}        # model, data and params are yours: the trainer reads them
data: {samples: 3000}

train:
  epochs: 30
  batch_size: 64

optimizer: {name: AdamW, learning_rate: 1e-2}
scheduler: {name: CosineAnnealingDecay, warmup: 1 epoch}

validate: {every: 3 epochs, monitor: accuracy, mode: max}
checkpoint:
  every: auto             # and on Ctrl-C, on SIGTERM, at a new best score, and at the end
  share_frozen: true      # tensors that do not change are written once
