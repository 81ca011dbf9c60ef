finish: {title: "Table III and Fig. 1b: every network on CIFAR-100"}
runs:
  - models: [VGG11, VGG11_COMO, VGG13, VGG13_COMO, VGG16, VGG16_COMO, VGG19, VGG19_COMO]
  - models: [ResNet18, ResNet18_COMO, ResNet34, ResNet34_COMO]
  - models: [ResNet50, ResNet50_COMO, ResNet101, ResNet101_COMO, ResNet152]
  - models: [ResNeXt50, ResNeXt101, ResNeXt152]
  - models: [SE_ResNet34, SE_ResNet50, SE_ResNet101, SE_ResNet152]
  - models: [InceptionV3, InceptionV4, Xception]
  - models: WRN_28_10  # in Fig. 1b only
