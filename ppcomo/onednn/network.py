"""Runs a Paddle model on the tuned kernels, inside Paddle's autograd."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from ppcomo.arch.como import COMO
from ppcomo.arch.layers import ClassifierHead, ConvNormAct
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.coverage import fallbacks, is_fusible, is_tunable, why_stock
from ppcomo.onednn.layers import ConvNorm, Folded, Pass, in_order
from ppcomo.onednn.library import MemoryDesc, reorder, supports_bf16, unavailable_reason
from ppcomo.onednn.tape import Gradient, Map, Tape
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
        self._folded: dict[nn.Layer, Folded] = {}

    def __call__(self, images: np.ndarray | Tensor) -> Any:
        """The model's output for NCHW `images`. An array is best a view of NHWC memory."""
        if _is_batch(images) and is_fusible(self.model):
            return self._run_fused(in_order(self.model), images)
        if isinstance(images, np.ndarray):
            images = paddle.to_tensor(np.ascontiguousarray(images), place=paddle.CPUPlace())
        self._report_fallbacks()
        with self._standing_in():
            return self.model(images)

    def weights_changed(self) -> None:
        """Free the folded weights that evaluation caches. It notices a change by itself."""
        self._folded.clear()

    def _report_fallbacks(self) -> None:
        found, reported = fallbacks(self.model), _reported.setdefault(self.model, set())
        if found.keys() - reported:
            reported.update(found)
            listed = (f"{_in_short(names)} ({reason})" for reason, names in found.items())
            log.warning("On stock Paddle, which is slower: %s", "; ".join(listed))

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        """While a user's own code runs, the layers that it may call have a tuned `forward`."""
        stand_ins = []
        for layer in self.model.sublayers(include_self=True):
            if stretches := _stretches(layer):
                stand_ins.append((layer, "forward", partial(self._forward, stretches)))
            # With another activation or combination, the convolution is still the bulk of the work.
            if type(layer) in (COMO, ConvNormAct) and not why_stock(layer, ["conv_norm"]):
                stand_ins.append((layer, "conv_norm", partial(self._conv_norm, layer)))
        try:
            for layer, name, method in stand_ins:
                vars(layer)[name] = method
            yield
        finally:
            for layer, name, _ in stand_ins:
                vars(layer).pop(name, None)

    def _conv_norm(self, unit: ConvNormAct, x: Any) -> Tensor:
        tunable = _is_batch(x)
        return self._run_fused([ConvNorm(unit)], x) if tunable else ConvNormAct.conv_norm(unit, x)

    def _forward(self, stretches: list[tuple[bool, list[nn.Layer]]], x: Any) -> Any:
        for tunable, layers in stretches:
            # Converting a map to NHWC and back costs more than a lone ReLU or pool would gain.
            if tunable and _is_batch(x) and any(layer.parameters() for layer in layers):
                x = self._run_fused([it for layer in layers for it in in_order(layer)], x)
            else:
                for layer in layers:
                    x = type(layer).forward(layer, x) if tunable else layer(x)
        return x

    def _run_fused(self, layers: list[nn.Layer], x: np.ndarray | Tensor) -> Tensor:
        parameters = (it for layer in layers for it in layer.parameters())
        trains = paddle.is_grad_enabled() and not all(it.stop_gradient for it in parameters)
        wants_dx = paddle.is_grad_enabled() and isinstance(x, Tensor) and not x.stop_gradient
        forward = Pass(Tape(recording=wants_dx or trains), self._folded)
        # Like Paddle's own kernels, these leave it to the loss to show an overflow.
        with np.errstate(all="ignore"):
            dx = Gradient() if wants_dx else None
            y = forward.chain(layers, Map(_to_nhwc(x, self.dtype), dx))
        flat = any(isinstance(layer, ClassifierHead) for layer in layers)
        if not y.gradient:
            return _to_nchw(y.data, flat)
        trained, backward = forward.tape.close()
        output = _Fused.apply(backward, dx, y, flat, *[x] * wants_dx, *trained)
        output.register_hook(_once_only())
        return output


class _Fused(PyLayer):
    """Joins a finished pass to Paddle's graph. `inputs` are x, if it has a `dx`, and parameters."""

    @staticmethod
    def forward(
        context: Any, backward: Callable, dx: Gradient | None, y: Map, flat: bool, *inputs: Tensor
    ) -> Tensor:
        context.saved = backward, dx, y.gradient, y.data.dtype
        return _to_nchw(y.data, flat)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        if paddle.is_grad_enabled():  # By `create_graph`, whose graph would leave this pass out.
            raise RuntimeError("the tuned CPU kernels have no second derivatives")
        backward, dx, dy, dtype = context.saved
        dy.add(_to_nhwc(gradient, dtype))
        with np.errstate(all="ignore"):
            gradients = backward()
        return (_to_nchw(*dx.take()), *gradients) if dx else tuple(gradients)


def _once_only() -> Callable[[Tensor], None]:
    """A hook that refuses a second backward pass: Paddle would crash on entering the PyLayer."""
    passes = count()

    def hook(_gradient: Tensor) -> None:
        if next(passes):
            raise RuntimeError("the tuned CPU kernels allow one backward pass for each forward")

    return hook


def _stretches(layer: nn.Layer) -> list[tuple[bool, list[nn.Layer]]]:
    """What `layer` runs, cut into stretches that are tunable and stretches that aren't.

    There are none if its own `forward` has to run.
    """
    if is_tunable(layer):
        return [(True, [layer])]
    if type(layer) is not nn.Sequential or why_stock(layer):
        return []
    return [(fits, list(run)) for fits, run in groupby(layer._sub_layers.values(), is_fusible)]


def _in_short(names: list[str]) -> str:
    first, *others = (name or "the model" for name in names)
    return f"{first} and {len(others)} more" if others else first


def _is_batch(x: Any) -> bool:
    if isinstance(x, Tensor):
        usual = x.dtype == paddle.float32 and x.place.is_cpu_place()
    else:
        usual = isinstance(x, np.ndarray)
    return usual and x.ndim == 4 and 0 not in x.shape


def _to_nhwc(x: np.ndarray | Tensor, dtype: str) -> Buffer:
    """A copy of NCHW maps or NC vectors; the caller may reuse its own memory before backward."""
    batch, channels, height, width = (*x.shape, 1, 1)[:4]
    nhwc = Buffer.empty((batch, height, width, channels), dtype)
    if isinstance(x, np.ndarray):
        source, layout = (
            Buffer.of_array(x.transpose(0, 2, 3, 1)),
            MemoryDesc.nhwc(nhwc.shape, "float32"),
        )
    else:
        source, layout = Buffer.of_tensor(x), MemoryDesc.dense((batch, channels, height, width))
    reorder(layout, MemoryDesc.nhwc(nhwc.shape, dtype))(source, nhwc)
    return nhwc


def _to_nchw(nhwc: Buffer, flat: bool = False) -> Tensor:
    layout = MemoryDesc.nhwc(nhwc.shape, nhwc.dtype)
    tensor = paddle.empty(layout.shape[:2] if flat else layout.shape, "float32")
    reorder(layout, MemoryDesc.dense(layout.shape))(nhwc, Buffer.of_tensor(tensor))
    return tensor
