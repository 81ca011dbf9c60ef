"""Calls a Paddle model with the tuned kernels in the place of Paddle's own."""

import inspect
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle import nn

from ppcomo.graph.interception import intercepting, is_intercepting
from ppcomo.onednn.deferral import Deferral
from ppcomo.onednn.execution import Executor
from ppcomo.onednn.library import supports_bf16, unavailable_reason
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
_reported: WeakKeyDictionary[nn.Layer, set[str]] = WeakKeyDictionary()
"""The reasons that the log has given for each model, which may pass through many networks."""


class TunedNetwork:
    """Calls `model` with faster kernels. The model keeps its parameters and is left as it was.

    `dtype` is that of the maps and of the convolutions' operands; parameters, their gradients,
    statistics and logits are always float32.
    """

    def __init__(self, model: nn.Layer, dtype: str = "float32") -> None:
        if reason := unavailable_reason():
            raise UserError(f"the tuned CPU kernels can't run here: {reason}")
        if dtype not in ("float32", "bfloat16"):
            raise UserError(f"the tuned CPU kernels take float32 or bfloat16, not {dtype}")
        if dtype == "bfloat16" and not supports_bf16():
            raise UserError("this processor has no bfloat16 instructions")
        self.model = model
        self.dtype = dtype
        self._executor = Executor(dtype)

    def __call__(self, images: Any, *arguments: Any, **options: Any) -> Any:
        """The model's output for NCHW `images`. An array is best a view of NHWC memory."""

        def call(deferral: Deferral | None) -> Any:
            x = images
            if isinstance(x, np.ndarray):
                is_batch = deferral and x.ndim == 4 and x.size
                x = deferral.images(x) if deferral and is_batch else paddle.to_tensor(x)
            return self.model(x, *arguments, **options)

        return self.run(call)

    def weights_changed(self) -> None:
        """Free the folded weights that evaluation caches. It notices a change by itself."""
        self._executor.folded.clear()

    def run(self, call: Callable[[Deferral | None], Any]) -> Any:
        if is_intercepting() or not paddle.in_dynamic_mode():
            return call(None)
        reported, stock = _reported.setdefault(self.model, set()), dict[str, list[nn.Layer]]()

        def report(operation: str, why: str) -> None:
            if (reason := f"{operation.strip('_')}: {why}") not in reported:
                stock.setdefault(reason, []).append(_calling_layer())

        deferral = Deferral(self._executor.run, report)
        self._executor.start_call()
        with intercepting(deferral.listen):
            result = call(deferral)
        deferral.flush()
        self._executor.end_call()
        if stock:
            reported.update(stock)
            names = {id(layer): name for name, layer in self.model.named_sublayers()}
            listed = (
                f"{_in_short([names.get(id(it), 'the model') for it in layers])} ({reason})"
                for reason, layers in stock.items()
            )
            log.warning("On stock Paddle, which is slower: %s", "; ".join(listed))
        return result


def _calling_layer() -> nn.Layer | None:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Layer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _in_short(names: list[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if others else first
