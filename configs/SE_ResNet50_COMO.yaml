_base_: base/cifar100.yaml

Arch:
  name: SE_ResNet50_COMO
  class_num: 100
