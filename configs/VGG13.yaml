_base_: base/cifar100.yaml

Arch:
  name: VGG13
  class_num: 100
