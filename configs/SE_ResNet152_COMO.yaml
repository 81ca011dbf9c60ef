_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet152_COMO
  class_num: 100
