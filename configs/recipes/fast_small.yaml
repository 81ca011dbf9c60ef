# cifar100_small's network and accuracy in under half its time. docs/recipes.md has the figures.
_base_: ../quick_start/cifar100_small.yaml

Global:
  epochs: 5
  eval_interval: 5
  precise_bn: null  # the default, which the paper's recipe turns off
  output_dir: output/fast_small

Optimizer:
  name: Muon
  momentum: 0.85
  filter_lr_scale: 0.12
  filter_weight_decay: 0.1
  regularizer: {name: L2, coeff: 3.0e-4}
  lr: {name: Linear, learning_rate: 0.5, warmup_epoch: 0.2}

Loss:
  Train:
    - CELoss: {epsilon: 0.1}

DataLoader:
  Train:
    dataset:
      transform_ops:
        - Pad_paddle_vision: {padding: 1, padding_mode: reflect}
        - RandCropImageV2: {size: 32}
        - RandFlipImage: {alternate: true}
        - ShrinkEarly: {sizes: [16, 24], until: [2, 3], interpolation: area}
        - NormalizeImage:
            mean: [0.5071, 0.4865, 0.4409]
            std: [0.2673, 0.2564, 0.2762]
    sampler:
      batch_size: 256
