# A run of a fraction of a second, on the folders that `helpers.write_folders` makes.
Global:
  epochs: 3
  image_shape: [3, 16, 16]
  output_dir: run
  device: cpu
  use_visualdl: false
Arch:
  name: ResNet18_COMO
  width: 4
Optimizer:
  name: Momentum
  regularizer: {name: L2, coeff: 5e-4}
  lr: {name: Cosine, learning_rate: 0.02}
DataLoader:
  Train:
    dataset: {name: ImageFolder}
    sampler: {batch_size: 8}
  Eval:
    dataset: {name: ImageFolder}
