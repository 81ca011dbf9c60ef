_base_: base/cifar100.yaml

Arch:
  name: ResNeXt152
  class_num: 100
