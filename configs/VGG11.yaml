_base_: base/cifar100.yaml

Arch:
  name: VGG11
  class_num: 100
