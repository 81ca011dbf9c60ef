# The full-size results, the most telling first, for a GPU that is free for a while:
#   ppcomo reproduce gpu --time-limit 8h -o Global.backend=torch -o AMP.use_amp=true
finish: {title: "Full-size results on CIFAR-100"}
runs:
  - models: [ResNet34_COMO, ResNet34, ResNet18_COMO, ResNet18]
  - configs: [recipes/fast, recipes/best]
  - experiment: controls
  - experiment: table3
