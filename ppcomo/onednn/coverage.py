"""Which layers the kernels can stand in for. Anything unusual stays with stock Paddle."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from ppcomo.arch.como import COMO
from ppcomo.arch.units import Block, Classifier, Concat, ConvUnit, Gate, NormUnit

LARGEST_WINDOW = 7


def pair(setting: Any) -> tuple[int, ...]:
    """A size for the height and the width, or () if it is given in another way."""
    sizes = (setting, setting) if isinstance(setting, int) else tuple(setting)
    return sizes if len(sizes) == 2 and all(isinstance(it, int) for it in sizes) else ()


def is_tunable(layer: nn.Layer) -> bool:
    """Whether the kernels compute exactly what `layer.forward` does."""
    rule = _RULES.get(type(layer))
    return rule is not None and "forward" not in vars(layer) and rule(layer)


def is_fusible(layer: nn.Layer) -> bool:
    """Whether `layer` is tunable, and nothing needs to see what goes into or comes out of it."""
    return _is_plain(layer, type(layer)) and is_tunable(layer)


def _is_plain(layer: nn.Layer, kind: Any) -> bool:
    return (
        type(layer) is kind
        and not (layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer))
        and getattr(layer, "_data_format", "NCHW") == "NCHW"
        and all(
            it is None or (it.dtype == paddle.float32 and it.place.is_cpu_place())
            for it in layer._parameters.values()
        )
    )


def _conv_unit(unit: ConvUnit) -> bool:
    conv = unit.conv
    return (
        _is_plain(conv, nn.Conv2D)
        and bool(pair(conv._padding))
        and (pair(conv._dilation), conv._padding_mode) == ((1, 1), "zeros")
        and (
            _is_plain(unit.bn, nn.Identity)
            or (_is_plain(unit.bn, nn.BatchNorm2D) and conv.bias is None)
        )
    )


def _pool(pool: nn.MaxPool2D | nn.AvgPool2D) -> bool:
    kernel, stride, padding = pair(pool.ksize), pair(pool.stride or pool.ksize), pair(pool.padding)
    if isinstance(pool, nn.MaxPool2D):
        usual = not pool.return_mask and pair(getattr(pool, "dilation", 1)) == (1, 1)
    else:
        usual = pool.exclusive and pool.divisor is None
    return (
        usual
        and pool.data_format == "NCHW"
        and bool(kernel and stride and padding)
        and max(kernel) <= LARGEST_WINDOW
    )


def _dropout(dropout: nn.Dropout) -> bool:
    return dropout.mode == "upscale_in_train" and dropout.axis is None


def _classifier(head: Classifier) -> bool:
    return (
        _is_plain(head.pool, nn.AdaptiveAvgPool2D)
        and pair(head.pool._output_size) == (1, 1)
        and _is_plain(head.dropout, nn.Dropout)
        and _dropout(head.dropout)
        and _is_plain(head.fc, nn.Linear)
    )


_RULES: dict[type, Callable[[Any], bool]] = {
    ConvUnit: _conv_unit,
    COMO: _conv_unit,
    NormUnit: lambda unit: _is_plain(unit.bn, nn.BatchNorm2D),
    Block: lambda block: is_fusible(block.body) and is_fusible(block.shortcut),
    Concat: lambda concat: all(map(is_fusible, concat.branches)),
    Gate: lambda gate: _is_plain(gate.squeeze, nn.Linear) and _is_plain(gate.excite, nn.Linear),
    Classifier: _classifier,
    nn.Sequential: lambda layers: all(map(is_fusible, layers._sub_layers.values())),
    nn.Identity: lambda _: True,
    nn.ReLU: lambda _: True,
    nn.Dropout: _dropout,
    nn.MaxPool2D: _pool,
    nn.AvgPool2D: _pool,
}
