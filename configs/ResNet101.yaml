_base_: base/cifar100.yaml

Arch:
  name: ResNet101
  class_num: 100
