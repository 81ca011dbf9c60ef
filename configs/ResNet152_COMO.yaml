_base_: base/cifar100.yaml

Arch:
  name: ResNet152_COMO
  class_num: 100
