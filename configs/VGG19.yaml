_base_: base/cifar100.yaml

Arch:
  name: VGG19
  class_num: 100
