finish: {title: "Table IV: the other data sets"}
runs:
  - configs: [food101, stanford_dogs, caltech60, caltech30, mit_indoors, cub200]
    models: [
      VGG11, VGG11_COMO, VGG13, VGG13_COMO, VGG16, VGG16_COMO, VGG19, VGG19_COMO,
      ResNet18, ResNet18_COMO, ResNet34, ResNet34_COMO,
      ResNet50, ResNet50_COMO, ResNet101, ResNet101_COMO,
    ]
