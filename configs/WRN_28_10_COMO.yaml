_base_: base/cifar100.yaml

Arch:
  name: WRN_28_10_COMO
  class_num: 100
