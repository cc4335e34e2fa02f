# yaml-language-server: $schema=../docs/config.schema.json
trainer: ../examples/char_lm.py:CharLm

model: {width: 64}
data: {file: null, window: 32}    # null: the source of Python's argparse

train: {steps: 600, batch_size: 16, workers: 1, clip_grad_norm: 1}
optimizer: {name: AdamW, learning_rate: 1e-2}
scheduler: {name: CosineAnnealingDecay, warmup: 20}
