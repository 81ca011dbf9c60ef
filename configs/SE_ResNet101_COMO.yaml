_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet101_COMO
  class_num: 100
