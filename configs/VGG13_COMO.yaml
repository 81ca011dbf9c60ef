_base_: base/cifar100.yaml

Arch:
  name: VGG13_COMO
  class_num: 100
