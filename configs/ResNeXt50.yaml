_base_: base/cifar100.yaml

Arch:
  name: ResNeXt50
  class_num: 100
