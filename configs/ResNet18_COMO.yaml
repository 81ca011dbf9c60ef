_base_: base/cifar100.yaml

Arch:
  name: ResNet18_COMO
  class_num: 100
