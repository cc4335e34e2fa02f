# yaml-language-server: $schema=../docs/config.schema.json
base: digits.yaml
trainer: ../examples/finetune.py:Parity

model: {classes: 2}

init:
  from: runs/digits    # or a .pdparams, a safetensors file, a TensorFlow checkpoint, ...
  skip: [head.*]

train:
  epochs: 4
  freeze: [backbone.*]
