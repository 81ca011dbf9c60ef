"""Paddle 3.3 has lost the old form of some operations that COMO and SE blocks use."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from paddle.base.framework import Variable
from paddle.base.layer_helper import LayerHelper

from ppcomo.graph.interception import intercepting

_OLD_NAMES = {"maximum": "elementwise_max", "multiply": "elementwise_mul", "sigmoid": "sigmoid"}


def old_operators() -> AbstractContextManager[None]:
    """In this block they can go into an `inference.pdmodel` again."""
    return intercepting(_listen)


def _listen(name: str, function: Callable, arguments: tuple, options: dict[str, Any]) -> Any:
    tensors = [it for it in (*arguments, *options.values()) if isinstance(it, Variable)]
    if not (name in _OLD_NAMES and tensors):
        return function(*arguments, **options)
    helper = LayerHelper(_OLD_NAMES[name])
    output = helper.create_variable_for_type_inference(tensors[0].dtype)
    inputs = dict(zip("XY", tensors, strict=False))
    helper.append_op(type=_OLD_NAMES[name], inputs=inputs, outputs={"Out": output})
    return output
