_base_: base/cifar100.yaml

Arch:
  name: ResNet152
  class_num: 100
