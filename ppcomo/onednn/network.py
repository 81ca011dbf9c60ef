"""Calls a Paddle model with the tuned kernels in the place of Paddle's own."""

import inspect
import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle import Tensor, nn

from ppcomo.graph.interception import intercepting, is_intercepting
from ppcomo.onednn.deferral import Deferral
from ppcomo.onednn.execution import Executor
from ppcomo.onednn.library import supports_bf16, unavailable_reason
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
_reported: WeakKeyDictionary[nn.Layer, set[tuple[str, bool]]] = WeakKeyDictionary()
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
        self._is_traceable = True

    def __call__(self, images: np.ndarray | Tensor) -> Any:
        """The model's output for NCHW `images`. An array is best a view of NHWC memory."""
        if isinstance(images, Tensor):
            return self.run(lambda _: self.model(images))
        return self.run(lambda to_tensor: self.model(to_tensor(images)))

    def weights_changed(self) -> None:
        """Free the folded weights that evaluation caches. It notices a change by itself."""
        self._executor.folded.clear()

    def run(self, call: Callable[[Callable[[np.ndarray], Tensor]], Any]) -> Any:
        """The result of `call`, which gets a function that turns an array into a tensor."""
        if is_intercepting() or not (self._is_traceable and paddle.in_dynamic_mode()):
            return call(paddle.to_tensor)
        reported = _reported.setdefault(self.model, set())
        stock: dict[tuple[str, bool], list[Any]] = {}

        def report(reason: str, is_costly: bool) -> None:
            if (reason, is_costly) not in reported:
                stock.setdefault((reason, is_costly), []).append(_calling_layer())

        deferral, failure = Deferral(self._executor.run, report), None
        with self._executor.one_call():
            try:
                with intercepting(deferral.listen):
                    result = call(deferral.images)
            except Exception as error:
                if not deferral.is_waiting:
                    raise
                failure = type(error).__name__
            else:
                deferral.flush()
        # Either the model is at fault, or some C code was given a tensor with no memory.
        if failure:
            result, self._is_traceable = call(paddle.to_tensor), False
            stock = {(f"tracing it raises a {failure}", True): [self.model]}
        if stock:
            reported.update(stock)
            names = {id(layer): name for name, layer in self.model.named_sublayers()}
            listed = (
                f"{_in_short([names.get(id(it), 'the model') for it in layers])} ({reason})"
                for (reason, _), layers in stock.items()
            )
            if any(is_costly for _, is_costly in stock):
                log.warning("On stock Paddle, which is slower: %s", "; ".join(listed))
            else:
                log.info("On stock Paddle, at little cost: %s", "; ".join(listed))
        return result


def _calling_layer() -> nn.Layer | None:
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), nn.Layer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _in_short(names: list[str]) -> str:
    first, *others = dict.fromkeys(names)
    return f"{first} and {len(others)} more" if others else first
