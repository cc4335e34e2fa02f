# yaml-language-server: $schema=../docs/config.schema.json
trainer: ../examples/adapter.py:Docstrings

model: {folder: minilm, rank: 8}
data: {split: val}

init:
  from: minilm                 # as published, in PyTorch's layout
  skip: ["*.lora_*", head.*]   # new in this model

train:
  epochs: 2
  batch_size: 16
  freeze: [embeddings.*, encoder.*.weight, encoder.*.bias]
optimizer: {name: AdamW, learning_rate: 3e-3}
scheduler: {name: CosineAnnealingDecay, warmup: 10}
validate: {monitor: accuracy, mode: max}
checkpoint: {every: 10, share_frozen: true}
