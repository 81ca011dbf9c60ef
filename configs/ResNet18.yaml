_base_: base/cifar100.yaml

Arch:
  name: ResNet18
  class_num: 100
