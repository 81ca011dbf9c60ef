_base_: base/cifar100.yaml

Arch:
  name: ResNeXt152_COMO
  class_num: 100
