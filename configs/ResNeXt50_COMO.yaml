_base_: base/cifar100.yaml

Arch:
  name: ResNeXt50_COMO
  class_num: 100
