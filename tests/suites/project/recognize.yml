Global:
  use_gpu: false
  epoch_num: 3
  log_smooth_window: 4
  print_batch_step: 2
  save_model_dir: output
  save_epoch_step: 2
  eval_batch_step: [0, 3]
  cal_metric_during_train: true
  character_dict_path: data/characters.txt
  max_text_length: 5
  use_space_char: false
Optimizer: {rate: 0.01}
Architecture: {model_type: rec, algorithm: CRNN, Head: {name: CTCHead}}
Loss: {name: CTCLoss}
PostProcess: {name: CTCLabelDecode}
Metric: {}
Train:
  dataset:
    name: SimpleDataSet
    data_dir: data
    label_file_list: [data/words.txt]
    ratio_list: [0.9]  # which builds a new loader for each epoch
    transforms:
      - DecodeImage: {img_mode: BGR, channel_first: false}
      - RecAug:
      - CTCLabelEncode:
      - RecResizeImg: {image_shape: [3, 32, 64]}
      - KeepKeys: {keep_keys: [image, label, length]}
  loader: {shuffle: true, batch_size_per_card: 2, drop_last: false, num_workers: 0}
Eval:
  dataset:
    name: SimpleDataSet
    data_dir: data
    label_file_list: [data/words.txt]
    transforms:
      - DecodeImage: {img_mode: BGR, channel_first: false}
      - CTCLabelEncode:
      - RecResizeImg: {image_shape: [3, 32, 64]}
      - KeepKeys: {keep_keys: [image, label, length]}
  loader: {shuffle: false, batch_size_per_card: 4, drop_last: false, num_workers: 0}
