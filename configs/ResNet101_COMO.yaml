_base_: base/cifar100.yaml

Arch:
  name: ResNet101_COMO
  class_num: 100
