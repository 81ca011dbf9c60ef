# Your own images, starting from an ImageNet ResNet18 of timm or torchvision (docs/fine-tuning.md).
#   python tools/train.py -c configs/quick_start/fine_tune.yaml -o Global.data_dir=FOLDER \
#       -o Global.pretrained_model=WEIGHTS
_base_: image_folder.yaml

Global:
  epochs: 10
  output_dir: output/fine_tune
  pretrained_model: resnet18.pdparams

Arch:
  stem: large  # that of the weights, whatever the image size

Optimizer:
  name: AdamW
  regularizer: {name: L2, coeff: 0.05}
  one_dim_param_no_weight_decay: true
  lr: {name: Cosine, learning_rate: 1.0e-3, warmup_epoch: 1}
