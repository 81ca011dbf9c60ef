# In PaddleClas's style, and read by both engines. It runs in a folder that holds cifar100/.
Global:
  checkpoints: null
  pretrained_model: null
  output_dir: theirs
  device: cpu
  seed: 1
  save_interval: 10
  eval_during_train: True
  eval_interval: 4
  epochs: 4
  print_batch_step: 10
  use_visualdl: False
  image_shape: [3, 32, 32]
  save_inference_dir: ./inference
Arch:
  name: ResNet18_COMO
  class_num: 100
  width: 8
Loss:
  Train:
    - CELoss: {weight: 1.0, epsilon: 0.1}
  Eval:
    - CELoss: {weight: 1.0}
Optimizer:
  name: Momentum
  momentum: 0.9
  lr: {name: Cosine, learning_rate: 0.05}
  regularizer: {name: L2, coeff: 0.0001}
DataLoader:
  Train:
    dataset:
      name: ImageNetDataset
      image_root: cifar100
      cls_label_path: cifar100/train_list.txt
      transform_ops:
        - DecodeImage: {to_rgb: True, channel_first: False}
        - RandFlipImage: {flip_code: 1}
        - NormalizeImage: &normalize {scale: 1.0/255.0, order: ''}
    sampler: {name: DistributedBatchSampler, batch_size: 20, drop_last: False, shuffle: True}
    loader: {num_workers: 0, use_shared_memory: False}
  Eval:
    dataset:
      name: ImageNetDataset
      image_root: cifar100
      cls_label_path: cifar100/test_list.txt
      transform_ops:
        - DecodeImage: {to_rgb: True, channel_first: False}
        - ResizeImage: {resize_short: 36}
        - CropImage: {size: 32}
        - NormalizeImage: *normalize
    sampler: {name: DistributedBatchSampler, batch_size: 50, drop_last: False, shuffle: False}
    loader: {num_workers: 0, use_shared_memory: False}
Infer:
  infer_imgs: null
  batch_size: 10
  transforms:
    - DecodeImage: {to_rgb: True, channel_first: False}
    - NormalizeImage: *normalize
    - ToCHWImage:
  PostProcess: {name: Topk, topk: 5, class_id_map_file: cifar100/label_list.txt}
Metric:
  Train:
    - TopkAcc: {topk: [1, 5]}
  Eval:
    - TopkAcc: {topk: [1, 5]}
