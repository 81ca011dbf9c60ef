_base_: base/cifar100.yaml

Arch:
  name: ResNeXt101
  class_num: 100
