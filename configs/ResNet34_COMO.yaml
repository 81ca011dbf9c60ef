_base_: base/cifar100.yaml

Arch:
  name: ResNet34_COMO
  class_num: 100
