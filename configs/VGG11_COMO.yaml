_base_: base/cifar100.yaml

Arch:
  name: VGG11_COMO
  class_num: 100
