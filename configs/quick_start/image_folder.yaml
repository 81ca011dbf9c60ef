# Your own images: class folders, lists or a table, with or without splits (docs/own-data.md).
#   python tools/train.py -c configs/quick_start/image_folder.yaml -o Global.data_dir=FOLDER
# The classes come from the data, and the transforms and the stem from image_shape.
Global:
  epochs: 30
  image_shape: [3, 224, 224]
  output_dir: output/image_folder

Arch:
  name: ResNet18_COMO

Optimizer:
  name: Momentum
  momentum: 0.9
  regularizer: {name: L2, coeff: 5.0e-4}
  lr: {name: Cosine, learning_rate: 0.025, warmup_epoch: 1}

DataLoader:
  Train:
    dataset: {name: ImageFolder}
    sampler: {batch_size: 32}
    loader: {num_workers: 4}
  Eval:
    dataset: {name: ImageFolder}
    sampler: {batch_size: 32}
    loader: {num_workers: 4}
