"""Folding batch norm into the convolution before it, for prediction."""

from paddle import nn

from ppcomo.arch import get_weights, set_weights
from ppcomo.arch.edits import why_unknown
from ppcomo.arch.layers import ConvNormAct
from ppcomo.weights.folding import folded


def fold_batch_norms(model: nn.Layer) -> None:
    """Leave each `ConvNormAct` one convolution with a bias, and each COMO that and a max.

    The model, changed in place, computes what it did in evaluation mode. It may be called twice.
    An edited unit keeps its batch norm, since it may do anything between the two.
    """
    for unit in model.sublayers(include_self=True):
        known = isinstance(unit, ConvNormAct) and not why_unknown(unit)
        if known and not isinstance(unit.bn, nn.Identity):
            weights, conv = folded(get_weights(unit), unit.bn._epsilon), unit.conv
            bias = weights["conv.bias"]
            conv.bias = conv.create_parameter([len(bias)], dtype=str(bias.dtype), is_bias=True)
            unit.bn = nn.Identity()
            set_weights(unit, get_weights(unit) | weights)
