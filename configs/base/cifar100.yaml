# CIFAR-100 with the paper's recipe. The data is downloaded to Global.data_dir if it isn't there.
_base_: paper.yaml

Global:
  image_shape: [3, 32, 32]

DataLoader:
  Train:
    dataset:
      name: Cifar100
      transform_ops:
        - Pad_paddle_vision: {padding: 4}
        - RandCropImageV2: {size: 32}
        - RandFlipImage: {flip_code: 1}
        - NormalizeImage: &normalize
            mean: [0.5071, 0.4865, 0.4409]
            std: [0.2673, 0.2564, 0.2762]
    sampler:
      batch_size: 128
  Eval:
    dataset:
      name: Cifar100
      transform_ops:
        - ResizeImage: {resize_short: 32}  # these two are for pictures of other sizes, in prediction
        - CropImage: {size: 32}
        - NormalizeImage: *normalize
    sampler:
      batch_size: 128
