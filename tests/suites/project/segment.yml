batch_size: 2
iters: 14
train_dataset:
  type: Dataset
  mode: train
  dataset_root: data
  train_path: data/masks.txt
  num_classes: 2
  transforms:
    - {type: ResizeStepScaling, min_scale_factor: 0.75, max_scale_factor: 1.25, scale_step_size: 0.25}
    - {type: RandomPaddingCrop, crop_size: [64, 64]}
    - {type: RandomHorizontalFlip}
    - {type: RandomDistort}
    - {type: Normalize}
val_dataset:
  type: Dataset
  mode: val
  dataset_root: data
  val_path: data/masks.txt
  num_classes: 2
  transforms: [{type: Normalize}]
model: {type: FastSCNN, num_classes: 2, enable_auxiliary_loss: true}
loss:
  types: [{type: DiceLoss}, {type: DiceLoss}]
  coef: [1, 0.4]
optimizer: {type: SGD, momentum: 0.9, weight_decay: 4.0e-5}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.01, end_lr: 0, power: 0.9, warmup_iters: 5, warmup_start_lr: 1.0e-4}
