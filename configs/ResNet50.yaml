_base_: base/cifar100.yaml

Arch:
  name: ResNet50
  class_num: 100
