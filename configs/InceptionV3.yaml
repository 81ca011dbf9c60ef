_base_: base/cifar100.yaml

Arch:
  name: InceptionV3
  class_num: 100
