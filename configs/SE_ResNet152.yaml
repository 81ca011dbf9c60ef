_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet152
  class_num: 100
