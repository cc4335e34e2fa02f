# yaml-language-server: $schema=../docs/config.schema.json
trainer: ../examples/fashion_mnist.py:FashionMnist

model: {width: 16}
data:
  folder: /usr/share/datasets/fashion-mnist
  flip: true    # set it to false for MNIST: a mirrored digit is another digit

train:
  epochs: 4
  batch_size: 128

optimizer: {name: AdamW, learning_rate: 3e-3, weight_decay: 0.05}
scheduler: {name: CosineAnnealingDecay, warmup: 100}

validate: {batch_size: 500, monitor: accuracy, mode: max}
checkpoint: {every: 1 min}
