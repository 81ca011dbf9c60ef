# The paper's recipe. It states 200 epochs and where the rate drops; the rest is our choice.
Global:
  epochs: 200
  transforms: crop_and_flip  # for a data set that lists none: the usual ones for its image size
  precise_bn: false

Optimizer:
  name: Momentum
  momentum: 0.9
  regularizer: {name: L2, coeff: 5.0e-4}
  lr:
    name: MultiStepDecay
    learning_rate: 0.1
    warmup_epoch: 1
    milestones: [79, 159]  # counted from the end of the warm-up: after epochs 80 and 160
    gamma: 0.1

Loss:
  Train:
    - CELoss: {weight: 1.0, epsilon: 0.0}
