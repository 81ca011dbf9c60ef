# The paper doesn't name the networks; these are our choice.
finish: {title: "Fig. 8b: the number of splits"}
runs:
  - models: [VGG11, VGG13, VGG16, VGG19, ResNet18]
  - models: &como [VGG11_COMO, VGG13_COMO, VGG16_COMO, VGG19_COMO, ResNet18_COMO]
  - models: *como
    set: {Arch.splits: 3}
  - models: *como
    set: {Arch.splits: 4}
