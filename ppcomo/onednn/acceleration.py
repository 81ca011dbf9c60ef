"""`accelerate`: any Paddle model, as a layer that runs on the tuned kernels."""

import copy
import logging
from typing import Any

from paddle import nn
from paddle.base import core

from ppcomo import onednn, process
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


def accelerate(model: nn.Layer, dtype: str = "float32") -> nn.Layer:
    """A twin of `model` that runs on the tuned CPU kernels, on every core.

    The two share their parameters, layers, hooks and mode. In `bfloat16`, only the maps and the
    convolutions' operands are rounded. On a GPU, or without the kernels, this returns `model`.
    """
    if not isinstance(model, nn.Layer):
        raise UserError(f"accelerate takes a paddle.nn.Layer, not {type(model).__name__}")
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"accelerate takes the dtype float32 or bfloat16, not {dtype}")
    if not all(it.place.is_cpu_place() for it in model.parameters()):
        return model
    if reason := onednn.unavailable_reason():
        log.warning("On stock Paddle, since the tuned CPU kernels can't run here: %s", reason)
        return model
    use_threads(process.thread_count())
    process.keep_freed_memory()
    return _twin(model, dtype)


def use_threads(count: int) -> None:
    """For the tuned kernels, and for what stays on stock Paddle, such as attention."""
    core.set_num_threads(count)
    onednn.set_threads(count)


def _twin(model: nn.Layer, dtype: str) -> nn.Layer:
    own: Any = getattr(type(model), "_stock_class", type(model))
    network = onednn.TunedNetwork(_sharing(model, own), dtype)

    class Accelerated(own):
        _stock_class = own

        def __call__(self, *inputs: Any, **options: Any) -> Any:
            return network.run(lambda _: own.__call__(self, *inputs, **options))

        def __deepcopy__(self, memo: dict) -> nn.Layer:
            """Through `model` itself, which its hooks may refer to."""
            copied = copy.deepcopy(model, memo)
            return memo[id(self)] if id(self) in memo else _twin(copied, dtype)

        def __reduce_ex__(self, _protocol: Any) -> tuple:
            return accelerate, (model, dtype)

    Accelerated.__name__, Accelerated.__qualname__ = own.__name__, own.__qualname__
    return _sharing(model, Accelerated)


def _sharing(model: nn.Layer, kind: type) -> nn.Layer:
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(model))
    return twin
