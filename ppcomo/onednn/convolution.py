"""Convolution and its two gradients, by oneDNN's direct method."""

from dataclasses import dataclass, replace

import numpy as np

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.library import dims, engine
from ppcomo.onednn.primitives import Arg, Layout, Primitive, cached, reorder

_DIRECT, _FORWARD_TRAINING = 1, 64
_CHANNEL_BLOCK = 16


@dataclass(frozen=True)
class Epilogue:
    """What a convolution does to its result before it stores it, in this order."""

    bias: bool = False
    residual: bool = False
    relu: bool = False


@dataclass(frozen=True)
class Convolution:
    """A convolution of NHWC maps of one shape. Weights and their gradients are float32 OIHW."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    groups: int = 1
    epilogue: Epilogue = Epilogue()

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, *size, _ = self.input_shape
        filters, _, *kernel = self.weight_shape
        axes = zip(size, kernel, self.stride, self.padding, strict=True)
        return batch, *((n + 2 * pad - k) // step + 1 for n, k, step, pad in axes), filters

    def pack(self, weight: Buffer) -> Buffer:
        """`weight` in the form that `forward` takes."""
        return self._pack_for(_forward(self), weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        y = Buffer.empty(self.output_shape, self.dtype)
        _forward(self)(x, packed, y, *(it for it in (bias, residual) if it is not None))
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        primitive = _backward_data(self)
        dx = Buffer.empty(self.input_shape, self.dtype)
        primitive(dy, self._pack_for(primitive, weight), dx)
        return dx

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        skips = self.weight_shape[2:] == (1, 1) and self.padding == (0, 0) and self.stride != (1, 1)
        if skips and self.dtype == "float32" and self.input_shape[-1] % _CHANNEL_BLOCK:
            # Left to drop the skipped pixels itself, oneDNN 3.6 overruns its scratch memory.
            x = Buffer.of_array(np.asarray(x)[:, :: self.stride[0], :: self.stride[1]])
            replace(self, input_shape=x.shape, stride=(1, 1)).weight_gradient(x, dy, out)
            return
        primitive = _backward_weights(self)
        packed = primitive.allocate(Arg.DIFF_WEIGHTS)
        primitive(x, dy, packed)
        reorder((primitive, Arg.DIFF_WEIGHTS), self._weights)(packed, out)

    def _pack_for(self, primitive: Primitive, weight: Buffer) -> Buffer:
        packed = primitive.allocate(Arg.WEIGHTS)
        reorder(self._weights, (primitive, Arg.WEIGHTS))(weight, packed)
        return packed

    @property
    def _weights(self) -> Layout:
        filters, *rest = self.weight_shape
        grouped = (self.groups, filters // self.groups, *rest)
        return Layout.dense(grouped if self.groups > 1 else self.weight_shape)

    def _operands(self, weight_dtype: str, *bias: object) -> tuple:
        """The arguments that oneDNN's three passes share; two of them also take a `bias`."""
        x = Layout.nhwc(self.input_shape, self.dtype).describe()
        y = Layout.nhwc(self.output_shape, self.dtype).describe()
        weights = Layout(self._weights.shape, weight_dtype).describe()
        padding = dims(*self.padding)
        return _DIRECT, x, weights, *bias, y, dims(*self.stride), dims(0, 0), padding, padding


@cached
def _forward(conv: Convolution) -> Primitive:
    roles = [Arg.SRC, Arg.WEIGHTS, Arg.DST]
    bias = residual = None
    if conv.epilogue.bias:
        bias = Layout.dense(conv.weight_shape[:1]).describe()
        roles.append(Arg.BIAS)
    if conv.epilogue.residual:
        residual = Layout.nhwc(conv.output_shape, conv.dtype)
        roles.append(Arg.RESIDUAL)
    arguments = engine(), _FORWARD_TRAINING, *conv._operands(conv.dtype, bias)
    relu = conv.epilogue.relu
    return Primitive("convolution_forward", arguments, roles, residual=residual, relu=relu)


@cached
def _backward_data(conv: Convolution) -> Primitive:
    hint = _forward(conv).description
    arguments = engine(), *conv._operands(conv.dtype), hint
    roles = [Arg.DIFF_DST, Arg.WEIGHTS, Arg.DIFF_SRC]
    return Primitive("convolution_backward_data", arguments, roles)


@cached
def _backward_weights(conv: Convolution) -> Primitive:
    hint = _forward(conv).description
    arguments = engine(), *conv._operands("float32", None), hint
    roles = [Arg.SRC, Arg.DIFF_DST, Arg.DIFF_WEIGHTS]
    return Primitive("convolution_backward_weights", arguments, roles)
