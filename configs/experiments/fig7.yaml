# Needs a concept set: -o finish.concepts=DIR, or broden1_224 in $PPCOMO_DATA.
finish: {name: ConceptCounts, title: "Fig. 7: concepts found by Network Dissection"}
skip_missing_data: true
runs:
  - configs: [base/cifar100, food101, stanford_dogs, caltech60, caltech30, mit_indoors, cub200]
    models: [VGG11, VGG11_COMO, ResNet18, ResNet18_COMO]
