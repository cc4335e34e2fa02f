use_gpu: false
use_npu: false
use_mlu: false
use_ema: true
log_iter: 2
save_dir: output
snapshot_epoch: 1
epoch: 3
worker_num: 0
metric: COCO
num_classes: 2

TrainDataset: &boxes
  name: COCODataSet
  dataset_dir: data
  image_dir: images
  anno_path: boxes.json
  data_fields: [image, gt_bbox, gt_class, is_crowd]
EvalDataset: {<<: *boxes, data_fields: [image]}

TrainReader:
  batch_size: 2
  shuffle: true
  drop_last: true
  mixup_epoch: 2
  sample_transforms: [Decode: {}, Mixup: {}, RandomDistort: {}, RandomFlip: {}]
  batch_transforms:
    - BatchRandomResize: {target_size: [96, 128], random_size: true, random_interp: true, keep_ratio: false}
    - NormalizeBox: {}
    - PadBox: {num_max_boxes: 4}
    - BboxXYXY2XYWH: {}
    - NormalizeImage: {mean: [0.5, 0.5, 0.5], std: [0.2, 0.2, 0.2]}
    - Permute: {}
    - Gt2YoloTarget: {anchors: &anchors [[16, 16], [32, 32]], anchor_masks: &masks [[0, 1]], downsample_ratios: [32]}
EvalReader: &plain
  batch_size: 4
  sample_transforms: [Decode: {}, Resize: {target_size: [64, 64], keep_ratio: false}, NormalizeImage: {mean: [0.5, 0.5, 0.5], std: [0.2, 0.2, 0.2]}, Permute: {}]
TestReader: *plain

architecture: YOLOv3
YOLOv3: {backbone: MobileNet, neck: PPYOLOTinyFPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}
MobileNet: {scale: 0.25, feature_maps: [13], with_extra_blocks: false, extra_block_filters: []}
PPYOLOTinyFPN: {detection_block_channels: [16], drop_block: true}
YOLOv3Head: {anchors: *anchors, anchor_masks: *masks, loss: YOLOv3Loss}
YOLOv3Loss: {downsample: [32]}
BBoxPostProcess:
  decode: {name: YOLOBox, conf_thresh: 0.005, downsample_ratio: 32}
  nms: {name: MultiClassNMS, keep_top_k: 5, score_threshold: 0.01}

LearningRate:
  base_lr: 0.001
  schedulers:
    - !PiecewiseDecay {gamma: 0.1, milestones: [2]}
    - !LinearWarmup {start_factor: 0.1, steps: 5}
OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.9}
  regularizer: {type: L2, factor: 0.0005}
