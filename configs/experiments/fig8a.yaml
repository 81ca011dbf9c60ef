finish: {title: "Fig. 8a: COMO on every layer"}
runs:
  - models: [VGG11, VGG13, VGG16, VGG19]
  - models: &como [VGG11_COMO, VGG13_COMO, VGG16_COMO, VGG19_COMO]
  - models: *como
    set: {Arch.placement: all}
