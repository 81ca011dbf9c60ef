"""Which layers the kernels can stand in for. Anything unusual stays with stock Paddle."""

from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import nn
from paddle.nn.layer import activation, common, container, pooling

from ppcomo.arch.como import COMO
from ppcomo.arch.edits import PARTS, is_known, why_hooked, why_unknown
from ppcomo.arch.layers import Block, ClassifierHead, Concat, ConvNormAct, NormAct, SqueezeExcite

LARGEST_WINDOW = 7

Needs = dict[str, bool]
"""For each setting that the kernels depend on, whether they can take it."""


def pair(setting: Any) -> tuple[int, ...]:
    """A size for the height and the width, or () if it is given in another way."""
    sizes = (setting, setting) if isinstance(setting, int) else tuple(setting)
    return sizes if len(sizes) == 2 and all(isinstance(it, int) for it in sizes) else ()


def is_tunable(layer: nn.Layer) -> bool:
    """Whether the kernels compute exactly what `layer.forward` does."""
    return not why_stock(layer) and all(map(is_fusible, _branches(layer)))


def is_fusible(layer: nn.Layer) -> bool:
    """Whether `layer` is tunable, and nothing needs to see what goes into or comes out of it."""
    return not why_hooked(layer) and is_tunable(layer)


def why_stock(layer: nn.Layer, methods: Iterable[str] = ()) -> str | None:
    """Why the kernels can't stand in for `layer`, or for its `methods`, branches aside."""
    kind = type(layer)
    if kind not in _RULES:
        return f"no kernel for {kind.__name__}"
    if not is_known(kind):
        raise NotImplementedError(f"coverage.py accepts {kind.__name__}, but edits.py lacks it")
    if reason := why_unknown(layer, methods):
        return reason
    parts = _parts(layer)
    needs = _RULES[kind](layer) | {
        "data format": all(getattr(it, "_data_format", "NCHW") == "NCHW" for it in parts),
        "dtype or device": all(
            it is None or (it.dtype == paddle.float32 and it.place.is_cpu_place())
            for part in parts
            for it in part._parameters.values()
        ),
    }
    unmet = [setting for setting, met in needs.items() if not met]
    return f"no kernel for this {unmet[0]} of {kind.__name__}" if unmet else None


def fallbacks(model: nn.Layer) -> dict[str, list[str]]:
    """Each reason why something runs on stock Paddle, with the names of the layers it holds for."""
    layers = dict(model.named_sublayers(include_self=True))
    parts = {id(part) for layer in layers.values() for part in _parts(layer)}
    found: dict[str, list[str]] = {}
    for name, layer in layers.items():
        only_holds = type(layer).forward is nn.Layer.forward
        if id(layer) in parts or only_holds:
            continue
        if reason := why_stock(layer) or why_hooked(layer):
            found.setdefault(reason, []).append(name)
    return found


def _parts(layer: nn.Layer) -> list[Any]:
    return [getattr(layer, name, None) for name in PARTS.get(type(layer), ())]


def _branches(layer: nn.Layer) -> Iterable[nn.Layer]:
    if isinstance(layer, Block):
        return layer.body, layer.shortcut
    if isinstance(layer, Concat):
        return layer.branches
    return layer._sub_layers.values() if isinstance(layer, nn.Sequential) else ()


def _conv_unit(unit: ConvNormAct) -> Needs:
    conv = unit.conv
    return {
        "padding": bool(pair(conv._padding)) and conv._padding_mode == "zeros",
        "dilation": pair(conv._dilation) == (1, 1),
        "bias": conv.bias is None or isinstance(unit.bn, nn.Identity),
    }


def _como(como: COMO) -> Needs:
    filters = como.conv.weight.shape[0]
    return _conv_unit(como) | {"number of splits": filters == como.splits * como.out_channels}


def _pool(pool: nn.MaxPool2D | nn.AvgPool2D) -> Needs:
    kernel, stride, padding = pair(pool.ksize), pair(pool.stride or pool.ksize), pair(pool.padding)
    if isinstance(pool, nn.MaxPool2D):
        usual = not pool.return_mask and pair(getattr(pool, "dilation", 1)) == (1, 1)
    else:
        usual = pool.exclusive and pool.divisor is None
    return {
        "mode": usual and pool.data_format == "NCHW",
        "window": bool(kernel and stride and padding) and max(kernel) <= LARGEST_WINDOW,
    }


def _dropout(dropout: nn.Dropout) -> Needs:
    return {"dropout mode": dropout.mode == "upscale_in_train" and dropout.axis is None}


def _classifier(head: ClassifierHead) -> Needs:
    return {"pooling": pair(head.pool._output_size) == (1, 1)} | _dropout(head.dropout)


def _any_settings(_: nn.Layer) -> Needs:
    return {}


# Paddle's classes come from their own modules, since a user may have assigned to `nn.ReLU`.
_RULES: dict[type, Callable[[Any], Needs]] = {
    ConvNormAct: _conv_unit,
    COMO: _como,
    ClassifierHead: _classifier,
    common.Dropout: _dropout,
    pooling.MaxPool2D: _pool,
    pooling.AvgPool2D: _pool,
    **dict.fromkeys([NormAct, Block, Concat, SqueezeExcite], _any_settings),
    **dict.fromkeys([container.Sequential, common.Identity, activation.ReLU], _any_settings),
}
