# yaml-language-server: $schema=../docs/config.schema.json
trainer: ../examples/gan.py:CircleGan

model: {noise: 8, width: 64}
train: {steps: 1500, batch_size: 128}

optimizer: {learning_rate: 5e-3}
scheduler: {name: CosineAnnealingDecay}    # each optimizer gets one
log: {every: 50}
