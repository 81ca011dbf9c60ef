_base_: base/cifar100.yaml

Arch:
  name: InceptionV4
  class_num: 100
