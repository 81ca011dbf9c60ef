finish: {title: "Fig. 5: training and test curves"}
runs:
  - models: [VGG13, VGG13_COMO, ResNet34, ResNet34_COMO]
