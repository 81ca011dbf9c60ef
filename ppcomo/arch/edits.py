"""Whether a layer still computes what its class is known for.

Whatever goes by a layer's class, and doesn't call it, asks here first. The answer comes from
comparing code: no trial input would show an edit that acts only on large maps, or late in a run.
"""

import dis
import inspect
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F

from ppcomo.arch import originals
from ppcomo.arch.como import COMO
from ppcomo.arch.layers import Block, ClassifierHead, Concat, ConvNormAct, NormAct, SqueezeExcite
from ppcomo.blueprints.activations import Identity, ReLU
from ppcomo.blueprints.combinations import Max

_FUNCTIONS: dict[type, list[Any]] = {Max: [(paddle, "maximum")], ReLU: [(F, "relu")], Identity: []}
"""The combinations and activations that we know, each with what it calls through `xp`."""
_LAYERS = COMO, ConvNormAct, NormAct, Block, Concat, SqueezeExcite, ClassifierHead
_ORIGINALS: dict[type, dict[str, Any]] = {
    kind: dict(inspect.getmembers(getattr(originals, kind.__name__), inspect.isfunction))
    for kind in (*_LAYERS, *_FUNCTIONS)
}
# Paddle's layers go by name, since `nn.ReLU` itself may have been assigned another class.
_PADDLE_LAYERS = {
    *("Conv2D", "BatchNorm2D", "Linear", "Identity", "Sequential"),
    *("ReLU", "Dropout", "MaxPool2D", "AvgPool2D", "AdaptiveAvgPool2D"),
}
_CONV_PARTS = {"conv": ["Conv2D"], "bn": ["BatchNorm2D", "Identity"]}
PARTS: dict[type, dict[str, list[str]]] = {
    COMO: _CONV_PARTS,
    ConvNormAct: _CONV_PARTS,
    NormAct: {"bn": ["BatchNorm2D"]},
    SqueezeExcite: {"squeeze": ["Linear"], "excite": ["Linear"]},
    ClassifierHead: {"pool": ["AdaptiveAvgPool2D"], "dropout": ["Dropout"], "fc": ["Linear"]},
}
"""The layers that a unit is made of. A block's branches may be anything, and are judged apart."""


def is_known(kind: type) -> bool:
    is_paddles = kind.__name__ in _PADDLE_LAYERS and kind.__module__.startswith("paddle.")
    return kind in _ORIGINALS or is_paddles


def why_unknown(layer: nn.Layer, methods: Iterable[str] = ()) -> str | None:
    """Why only running `layer.forward`, or its `methods`, can tell what it computes."""
    kind: type = type(layer)
    if not is_known(kind):
        return f"{kind.__name__} is not one of ppcomo's own"
    ours = _ORIGINALS.get(kind, {})
    for name in ("__call__", *(methods or ours or ["forward"])):
        method, original = getattr(kind, name, None), ours.get(name)
        same = _same_code(method, original) if original else _is_paddles_method(method, kind, name)
        if not same or name in vars(layer):
            return f"{kind.__name__}.{name} has been changed"
        for module, function in _FUNCTIONS.get(kind) or _paddle_calls(method):
            if not _is_paddles(getattr(module, function), function):
                return f"{module.__name__}.{function} has been changed"
    for name, usual in PARTS.get(kind, {}).items():
        part = getattr(layer, name, None)
        if type(part).__name__ not in usual:
            return f"{kind.__name__}.{name} is a {type(part).__name__}"
        if reason := why_hooked(part) or why_unknown(part):
            return reason
    functions = (vars(layer).get(name) for name in ("activation", "combine") if not methods)
    return next(filter(None, (why_unknown(it) for it in functions if it is not None)), None)


def why_hooked(layer: nn.Layer) -> str | None:
    """A hook may read or change what goes into and comes out of `forward`."""
    return "a hook is registered" if layer._forward_pre_hooks or layer._forward_post_hooks else None


def _same_code(method: Any, original: Any) -> bool:
    return (
        inspect.isfunction(method)
        and _instructions(method.__code__) == _instructions(original.__code__)
        and all(
            method.__globals__.get(name) is original.__globals__.get(name)
            for name in original.__code__.co_names
        )
    )


@lru_cache
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """All that the code does, without its docstring, comments and the names of its variables."""

    def operand(it: dis.Instruction) -> Any:
        if isinstance(it.argval, CodeType):
            return _instructions(it.argval)
        return it.argrepr if it.opcode in dis.hasconst + dis.hasname else it.arg

    return [(it.opname, operand(it)) for it in dis.get_instructions(code)]


@lru_cache
def _paddle_calls(method: Any) -> list[tuple[Any, str]]:
    """The functions that `method` looks up in `paddle` or in `F` each time that it runs."""
    method = inspect.unwrap(method)
    return [
        (module, second.argval)
        for first, second in pairwise(dis.get_instructions(method))
        if first.opname == "LOAD_GLOBAL" and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
        for module in (paddle, F)
        if method.__globals__.get(first.argval) is module
        and callable(getattr(module, second.argval, None))
    ]


@lru_cache
def _is_paddles_method(method: Any, kind: type, name: str) -> bool:
    names = [f"{base.__name__}.{name}" for base in kind.__mro__]
    return _is_paddles(method, name) and method.__qualname__ in names


@lru_cache
def _is_paddles(function: Any, name: str) -> bool:
    """By where its code was defined: a wrapper copies the name and module of what it wraps."""
    return all(
        inspect.isbuiltin(it)
        or (inspect.isfunction(it) and it.__globals__.get("__name__", "").startswith("paddle."))
        for it in (function, inspect.unwrap(function))
    ) and function.__name__.strip("_") == name.strip("_")
