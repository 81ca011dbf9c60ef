"""Runs a Paddle model on the tuned kernels, inside Paddle's autograd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, groupby
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from ppcomo.arch.como import COMO
from ppcomo.arch.units import Classifier
from ppcomo.errors import UserError
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.coverage import is_fusible, is_tunable
from ppcomo.onednn.layers import AllSplits, Folded, Pass, in_order
from ppcomo.onednn.library import supports_bf16, unavailable_reason
from ppcomo.onednn.primitives import Layout, reorder
from ppcomo.onednn.tape import Gradient, Map, Tape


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
        with self._standing_in():
            return self.model(images)

    def weights_changed(self) -> None:
        """Forget the folded weights that evaluation keeps between batches."""
        self._folded.clear()

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        """While a user's own code runs, the layers that it may call have a tuned `forward`."""
        layers = [
            layer
            for layer in self.model.sublayers(include_self=True)
            if (is_tunable(layer) or type(layer) is nn.Sequential) and "forward" not in vars(layer)
        ]
        stretches = [_stretches(layer) for layer in layers]
        try:
            for layer, its_stretches in zip(layers, stretches, strict=True):
                vars(layer)["forward"] = partial(self._forward, its_stretches)
                if type(layer) is COMO:
                    layer.__dict__["all_splits"] = partial(self._all_splits, layer)
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)
                vars(layer).pop("all_splits", None)

    def _all_splits(self, layer: COMO, x: Any) -> Tensor:
        return self._run_fused([AllSplits(layer)], x) if _is_batch(x) else COMO.all_splits(layer, x)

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
        trained = {}
        if paddle.is_grad_enabled():
            everything = (it for layer in layers for it in layer.parameters())
            trained = {id(it): it for it in everything if not it.stop_gradient}
        wants_dx = paddle.is_grad_enabled() and isinstance(x, Tensor) and not x.stop_gradient
        forward = Pass(Tape(recording=wants_dx or bool(trained)), self._folded)
        # Like Paddle's own kernels, these leave it to the loss to show an overflow.
        with np.errstate(all="ignore"):
            dx = Gradient() if wants_dx else None
            y = forward.chain(layers, Map(_to_nhwc(x, self.dtype), dx))
        flat = any(isinstance(layer, Classifier) for layer in layers)
        if not y.gradient:
            return _to_nchw(y.data, flat)
        backward = forward.tape.close(list(trained.values()))
        output = _Fused.apply(backward, dx, y, flat, *[x] * wants_dx, *trained.values())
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
    """What `layer` runs, cut into stretches that are tunable and stretches that aren't."""
    if is_tunable(layer):
        return [(True, [layer])]
    return [(fits, list(run)) for fits, run in groupby(layer._sub_layers.values(), is_fusible)]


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
            Layout.nhwc(nhwc.shape, "float32"),
        )
    else:
        source, layout = Buffer.of_tensor(x), Layout.dense((batch, channels, height, width))
    reorder(layout, Layout.nhwc(nhwc.shape, dtype))(source, nhwc)
    return nhwc


def _to_nchw(nhwc: Buffer, flat: bool = False) -> Tensor:
    layout = Layout.nhwc(nhwc.shape, nhwc.dtype)
    tensor = paddle.empty(layout.shape[:2] if flat else layout.shape, "float32")
    reorder(layout, Layout.dense(layout.shape))(nhwc, Buffer.of_tensor(tensor))
    return tensor
