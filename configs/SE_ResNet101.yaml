_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet101
  class_num: 100
