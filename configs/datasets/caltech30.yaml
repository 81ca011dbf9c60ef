# Caltech-30 at 224 pixels with the paper's recipe. It is downloaded to Global.data_dir if absent.
_base_: ../base/paper.yaml

Global:
  image_shape: [3, 224, 224]  # the transforms and the stem follow from this
  output_dir: output/caltech30

Arch:
  name: ResNet18_COMO

DataLoader:
  Train:
    dataset: {name: Caltech30}
    loader: {num_workers: 8}
  Eval:
    dataset: {name: Caltech30}
    loader: {num_workers: 8}
