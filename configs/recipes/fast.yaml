# NOT YET RUN. For a GPU; it aims at the paper's 79.50 in 40 epochs. fast_small is for a CPU.
#   ppcomo train -c fast -o Global.backend=torch -o AMP.use_amp=true
_base_: fast_small.yaml

Global:
  epochs: 40
  eval_interval: 10
  output_dir: output/fast

Arch:
  name: ResNet34_COMO
  class_num: 100
  width: 64

Optimizer:
  filter_lr_scale: 0.08
  lr: {warmup_epoch: 1}

DataLoader:
  Train:
    dataset:
      transform_ops:
        - Pad_paddle_vision: {padding: 4, padding_mode: reflect}
        - RandCropImageV2: {size: 32}
        - RandFlipImage: {alternate: true}
        - ShrinkEarly: {sizes: [16, 24], until: [8, 18], interpolation: area}
        - NormalizeImage:
            mean: [0.5071, 0.4865, 0.4409]
            std: [0.2673, 0.2564, 0.2762]
      batch_transform_ops:
        - OpSampler:
            CutmixOperator: {alpha: 1.0, prob: 0.5}
    sampler:
      batch_size: 512
      drop_last: true  # a short batch would miss the compiled step
  Eval:
    sampler:
      batch_size: 500
