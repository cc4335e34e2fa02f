# yaml-language-server: $schema=../docs/config.schema.json
trainer: ../examples/digits.py:Digits

model: {width: 16, dropout: 0.2}

train:
  epochs: 30
  batch_size: 32

optimizer:
  name: AdamW
  learning_rate: 3e-3
  weight_decay: 0.05

scheduler:
  name: CosineAnnealingDecay
  warmup: 1 epoch

validate: {every: 2 epochs, batch_size: 128, monitor: accuracy, mode: max}
checkpoint: {every: 200}
