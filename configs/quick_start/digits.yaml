# Handwritten digits that come with scikit-learn: nothing to download, and done in seconds.
Global:
  epochs: 12
  image_shape: [3, 16, 16]
  output_dir: output/digits

Arch:
  name: ResNet18_COMO
  width: 16

Optimizer:
  name: Momentum
  momentum: 0.9
  regularizer: {name: L2, coeff: 5.0e-4}
  lr: {name: Cosine, learning_rate: 0.05, warmup_epoch: 1}

DataLoader:
  Train:
    dataset:
      name: Digits
      transform_ops:
        - ResizeImage: {size: 16}
        - Pad_paddle_vision: {padding: 1}
        - RandCropImageV2: {size: 16}
        - NormalizeImage: &normalize {mean: [0.3, 0.3, 0.3], std: [0.38, 0.38, 0.38]}
    sampler:
      batch_size: 64
  Eval:
    dataset:
      name: Digits
      transform_ops:
        - ResizeImage: {size: 16}
        - NormalizeImage: *normalize
