_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet34
  class_num: 100
