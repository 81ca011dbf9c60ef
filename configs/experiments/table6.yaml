finish: {title: "Table VI: with mixup"}
runs:
  - models: [
      VGG11, VGG11_COMO, VGG13, VGG13_COMO, VGG16, VGG16_COMO, VGG19, VGG19_COMO,
      ResNet18, ResNet18_COMO, ResNet34, ResNet34_COMO, ResNet50, ResNet50_COMO,
      ResNet101, ResNet101_COMO,  # the paper has no plain one; it is here as the baseline
      ResNeXt101,
    ]
    set:
      DataLoader.Train.dataset.batch_transform_ops: [MixupOperator: {alpha: 1.0}]
