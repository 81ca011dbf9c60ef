_base_: base/cifar100.yaml

Arch:
  name: Xception
  class_num: 100
