_base_: base/cifar100.yaml

Arch:
  name: ResNet34
  class_num: 100
