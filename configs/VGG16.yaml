_base_: base/cifar100.yaml

Arch:
  name: VGG16
  class_num: 100
