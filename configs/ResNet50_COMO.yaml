_base_: base/cifar100.yaml

Arch:
  name: ResNet50_COMO
  class_num: 100
