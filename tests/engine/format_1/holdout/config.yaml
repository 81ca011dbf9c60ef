Global:
  backend: paddle
  device: auto
  seed: 0
  epochs: 4
  image_shape:
  - 3
  - 32
  - 32
  data_dir: /tmp/ppcomo/data
  output_dir: /tmp/ppcomo/holdout
  save_inference_dir: /tmp/ppcomo/inference
  pretrained_model: null
  checkpoints: null
  save_interval: 10
  keep_checkpoints: 3
  eval_during_train: true
  eval_interval: 1
  print_batch_step: 50
  use_visualdl: false
  update_freq: 1
  freeze: []
  early_stop_patience: null
  to_static: null
  tuned_kernels: true
  use_dali: false
  use_multilabel: false
  eval_mode: classification
Arch:
  name: VGG11_COMO
  class_num: 4
  width: 1
  splits: 2
  placement: reduction
  split_norm: true
  split_kernel: 3
AMP:
  use_amp: false
  dtype: bfloat16
  use_fp16_test: false
  level: O1
  use_promote: false
  scale_loss: 32768.0
  use_dynamic_loss_scaling: true
EMA: null
Loss:
  Train:
  - CELoss:
      weight: 1.0
      epsilon: 0.0
      class_weights: null
  Eval:
  - CELoss:
      weight: 1.0
      epsilon: 0.0
      class_weights: null
Optimizer:
  name: Momentum
  lr:
    name: Cosine
    warmup_epoch: 1.0
    warmup_start_lr: 0.0
    by_epoch: false
    last_epoch: -1
    verbose: false
    learning_rate: 0.025
    eta_min: 0.0
  regularizer:
    name: L2
    coeff: 0.0005
  weight_decay: null
  no_weight_decay_name: ''
  one_dim_param_no_weight_decay: false
  multi_precision: true
  momentum: 0.9
  use_nesterov: false
DataLoader:
  Train:
    dataset:
      name: ImageFolder
      mode: null
      holdout: 9
      limit: null
      transform_ops:
      - DecodeImage:
          to_rgb: true
          channel_first: false
          to_np: true
          backend: cv2
      - ResizeImage:
          interpolation: bilinear
          backend: cv2
          size: null
          resize_short: 32
      - CropImage:
          size:
          - 32
          - 32
      - Pad_paddle_vision:
          padding: 4
          fill: 0
          padding_mode: constant
      - RandCropImageV2:
          size:
          - 32
          - 32
      - RandFlipImage:
          flip_code: 1
          alternate: false
      - NormalizeImage:
          scale: 0.00392156862745098
          mean:
          - 0.485
          - 0.456
          - 0.406
          std:
          - 0.229
          - 0.224
          - 0.225
          order: ''
          channel_num: 3
          output_fp16: false
      batch_transform_ops: []
      image_root: null
    sampler:
      name: DistributedBatchSampler
      batch_size: 5
      drop_last: false
      shuffle: true
    loader:
      num_workers: 4
      use_shared_memory: true
      skip_unreadable: false
      cache_mb: 1024
  Eval:
    dataset:
      name: ImageFolder
      mode: null
      holdout: 9
      limit: null
      transform_ops:
      - DecodeImage:
          to_rgb: true
          channel_first: false
          to_np: true
          backend: cv2
      - ResizeImage:
          interpolation: bilinear
          backend: cv2
          size: null
          resize_short: 32
      - CropImage:
          size:
          - 32
          - 32
      - NormalizeImage:
          scale: 0.00392156862745098
          mean:
          - 0.485
          - 0.456
          - 0.406
          std:
          - 0.229
          - 0.224
          - 0.225
          order: ''
          channel_num: 3
          output_fp16: false
      batch_transform_ops: []
      image_root: null
    sampler:
      name: DistributedBatchSampler
      batch_size: 32
      drop_last: false
      shuffle: true
    loader:
      num_workers: 4
      use_shared_memory: true
      skip_unreadable: false
      cache_mb: 1024
Metric:
  Train: []
  Eval: []
Infer:
  infer_imgs: null
  batch_size: 64
  transforms: null
  PostProcess:
    name: Topk
    topk: 5
    class_id_map_file: null
