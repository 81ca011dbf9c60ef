_base_: base/cifar100.yaml

Arch:
  name: ResNeXt101_COMO
  class_num: 100
