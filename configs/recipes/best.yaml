# NOT YET RUN. Current practice, for a GPU; it aims at 82.5, above the paper's best figure.
#   ppcomo train -c best -o Global.backend=torch -o AMP.use_amp=true
_base_: ../ResNet34_COMO.yaml

Global:
  epochs: 300
  precise_bn: null  # the default, which the paper's recipe turns off
  output_dir: output/best

EMA:
  decay: 0.999

Optimizer:
  use_nesterov: true
  one_dim_param_no_weight_decay: true
  lr: {name: Cosine, learning_rate: 0.1, warmup_epoch: 5}

Loss:
  Train:
    - CELoss: {epsilon: 0.1}

DataLoader:
  Train:
    dataset:
      transform_ops:
        - Pad_paddle_vision: {padding: 4, padding_mode: reflect}
        - RandCropImageV2: {size: 32}
        - RandFlipImage: {flip_code: 1}
        - RandAugment: {num_layers: 2, magnitude: 5}
        - NormalizeImage:
            mean: [0.5071, 0.4865, 0.4409]
            std: [0.2673, 0.2564, 0.2762]
      batch_transform_ops:
        - OpSampler:
            MixupOperator: {alpha: 0.8, prob: 0.3}
            CutmixOperator: {alpha: 1.0, prob: 0.5}
