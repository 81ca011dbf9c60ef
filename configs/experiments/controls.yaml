# Is it the maximum that helps, or only a shortcut that sees every pixel? Not in the paper.
# On a CPU: ppcomo reproduce controls --scale small
finish: {title: "COMO and its controls"}
seeds: [0, 1, 2]
runs:
  - models: ResNet18
  - {models: ResNet18, set: {Arch.shortcut: avgpool}}
  - {models: ResNet18_COMO, set: {Arch.splits: 1}}
  - models: ResNet18_COMO
  - {models: ResNet18_COMO, set: {Arch.splits: 4}}
  - {models: ResNet18_COMO, set: {Arch.shortcut: avgpool, Arch.split_kernel: 1}}
  - {models: ResNet18_COMO, set: {Arch.shortcut: avgpool}}
  - models: [VGG13, VGG13_COMO]
  - {models: VGG13_COMO, set: {Arch.split_norm: false}}
  - {models: VGG13_COMO, set: {Arch.placement: all}}
