_base_: base/cifar100.yaml

Arch:
  name: VGG19_COMO
  class_num: 100
