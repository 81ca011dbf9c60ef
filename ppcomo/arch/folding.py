"""Folding batch norm into the convolution before it, for prediction."""

import numpy as np
from paddle import nn

from ppcomo.arch.units import ConvUnit


def fold_batch_norms(model: nn.Layer) -> None:
    """Leave each `ConvUnit` one convolution with a bias, and each COMO that and a max.

    The model, changed in place, computes what it did in evaluation mode. It may be called twice.
    """
    for unit in model.sublayers(include_self=True):
        if isinstance(unit, ConvUnit) and not isinstance(unit.bn, nn.Identity):
            _fold(unit.conv, unit.bn)
            unit.bn = nn.Identity()


def _fold(conv: nn.Conv2D, norm: nn.BatchNorm2D) -> None:
    weight = conv.weight.numpy()
    gain, shift, mean, variance = (
        tensor.numpy().astype(np.float64)
        for tensor in (norm.weight, norm.bias, norm._mean, norm._variance)
    )
    scale = gain / np.sqrt(variance + norm._epsilon)
    conv.weight.set_value((weight * scale[:, None, None, None]).astype(weight.dtype))
    conv.bias = conv.create_parameter([len(scale)], dtype=str(weight.dtype), is_bias=True)
    conv.bias.set_value((shift - mean * scale).astype(weight.dtype))
