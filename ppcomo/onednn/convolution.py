"""Convolution and its two gradients by oneDNN's direct method, or by im2col."""

from dataclasses import astuple, dataclass, replace
from math import prod
from operator import add

from ppcomo.onednn import library
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels import elementwise, windows
from ppcomo.onednn.library import Arg, MemoryDesc, Primitive, dims, engine, matmul, reorder

_DIRECT = 1


@dataclass(frozen=True)
class Epilogue:
    """What a convolution does to its result before it stores it, in this order."""

    bias: bool = False
    residual: bool = False
    relu: bool = False


@dataclass(frozen=True)
class Convolution:
    """oneDNN's direct method, on NHWC maps. Weights and their gradients are float32 OIHW."""

    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    dtype: str
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    groups: int = 1
    epilogue: Epilogue = Epilogue()
    dilation: tuple[int, ...] = (1, 1)
    padding_after: tuple[int, ...] | None = None
    """Below and to the right, where it differs from `padding`."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        batch, *size, _ = self.input_shape
        filters, _, *kernel = self.weight_shape
        pads = map(add, self.padding, self.padding_after or self.padding)
        axes = zip(size, pads, kernel, self.dilation, self.stride, strict=True)
        sides = ((n + pad - (k - 1) * gap - 1) // step + 1 for n, pad, k, gap, step in axes)
        return batch, *sides, filters

    def pack(self, weight: Buffer) -> Buffer:
        """`weight` in the form that `forward` takes."""
        return self._pack_for(_primitive(self, Arg.DST), weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        y = Buffer.empty(self.output_shape, self.dtype)
        _primitive(self, Arg.DST)(x, packed, y, *(it for it in (bias, residual) if it is not None))
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        primitive = _primitive(self, Arg.DIFF_SRC)
        dx = Buffer.empty(self.input_shape, self.dtype)
        primitive(dy, self._pack_for(primitive, weight), dx)
        return dx

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        primitive = _primitive(self, Arg.DIFF_WEIGHTS)
        packed = primitive.allocate(Arg.DIFF_WEIGHTS)
        primitive(x, dy, packed)
        reorder((primitive, Arg.DIFF_WEIGHTS), self._weights)(packed, out)

    def _pack_for(self, primitive: Primitive, weight: Buffer) -> Buffer:
        packed = primitive.allocate(Arg.WEIGHTS)
        reorder(self._weights, (primitive, Arg.WEIGHTS))(weight, packed)
        return packed

    @property
    def _weights(self) -> MemoryDesc:
        filters, *rest = self.weight_shape
        grouped = (self.groups, filters // self.groups, *rest)
        return MemoryDesc.dense(grouped if self.groups > 1 else self.weight_shape)

    @property
    def _windows(self) -> windows.Windows:
        kernel = self.weight_shape[2:]
        return windows.Windows(self.input_shape[3], kernel, self.stride, self.padding)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return *self.input_shape[1:3], *self.output_shape[:3]


@library.cached
def _primitive(conv: Convolution, result: Arg) -> Primitive:
    """oneDNN's pass that computes `result`: the output, or one of the two gradients."""
    x = MemoryDesc.nhwc(conv.input_shape, conv.dtype).describe()
    y = MemoryDesc.nhwc(conv.output_shape, conv.dtype)
    weight_dtype = "float32" if result == Arg.DIFF_WEIGHTS else conv.dtype
    head = _DIRECT, x, MemoryDesc(conv._weights.shape, weight_dtype).describe()
    gaps, after = [it - 1 for it in conv.dilation], conv.padding_after or conv.padding
    tail = y.describe(), dims(*conv.stride), dims(*gaps), dims(*conv.padding), dims(*after)
    if result == Arg.DST:
        has_bias, has_residual, relu = astuple(conv.epilogue)
        roles = [Arg.SRC, Arg.WEIGHTS, result]
        roles += [Arg.BIAS] * has_bias + [Arg.RESIDUAL] * has_residual
        bias = MemoryDesc.dense(conv.weight_shape[:1]).describe() if has_bias else None
        arguments = engine(), library.FORWARD_TRAINING, *head, bias, *tail
        return Primitive("convolution_forward", arguments, roles, y if has_residual else None, relu)
    hint = _primitive(conv, Arg.DST).description
    if result == Arg.DIFF_SRC:
        roles = [Arg.DIFF_DST, Arg.WEIGHTS, result]
        return Primitive("convolution_backward_data", (engine(), *head, *tail, hint), roles)
    roles = [Arg.SRC, Arg.DIFF_DST, result]
    return Primitive("convolution_backward_weights", (engine(), *head, None, *tail, hint), roles)


class Im2col(Convolution):
    """One matrix product, which reads OIHW weights as they lie. It has no epilogue or groups.

    oneDNN's direct method rearranges the weights three times a step. Where the weights outweigh the
    maps, it is cheaper to rearrange the maps.
    """

    def pack(self, weight: Buffer) -> Buffer:
        return self._cast(weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        inputs, weights, outputs = self._matrices
        y = Buffer.empty(self.output_shape, self.dtype)
        matmul(inputs, weights.transpose(1, 0), outputs)(self._patches(x), packed, y)
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        inputs, weights, outputs = self._matrices
        patches = Buffer.empty(inputs.shape, self.dtype)
        matmul(outputs, weights, inputs)(dy, self.pack(weight), patches)
        if self._is_pointwise:
            return replace(patches, shape=self.input_shape)
        dx = Buffer.empty(self.input_shape)
        windows.col2im(patches, dx, *self._sizes, w=self._windows)
        return self._cast(dx)

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        inputs, weights, outputs = self._matrices
        gradient = weights._replace(dtype="float32")
        matmul(outputs.transpose(1, 0), inputs, gradient)(dy, self._patches(x), out)

    def _patches(self, x: Buffer) -> Buffer:
        if self._is_pointwise:
            return x
        patches = Buffer.empty(self._matrices[0].shape, self.dtype)
        windows.im2col(x, patches, *self._sizes, w=self._windows)
        return patches

    def _cast(self, source: Buffer) -> Buffer:
        if source.dtype == self.dtype:
            return source
        cast = Buffer.empty(source.shape, self.dtype)
        elementwise.copy(source, cast, source.size)
        return cast

    @property
    def _is_pointwise(self) -> bool:
        return (self.weight_shape[2:], self.stride, self.padding) == ((1, 1), (1, 1), (0, 0))

    @property
    def _matrices(self) -> list[MemoryDesc]:
        """The patches, the weights and the output."""
        *pixels, filters = self.output_shape
        rows, depth = prod(pixels), prod(self.weight_shape[1:])
        shapes = (rows, depth), (filters, depth), (rows, filters)
        return [MemoryDesc.dense(shape, self.dtype) for shape in shapes]
