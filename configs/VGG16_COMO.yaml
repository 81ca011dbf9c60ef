_base_: base/cifar100.yaml

Arch:
  name: VGG16_COMO
  class_num: 100
