# All of CIFAR-100 on a CPU in minutes: a narrow network and a short schedule.
_base_: ../ResNet18_COMO.yaml

Global:
  epochs: 10
  output_dir: output/cifar100_small

Arch:
  width: 16

Optimizer:
  lr: {name: Cosine, learning_rate: 0.1, warmup_epoch: 1}
