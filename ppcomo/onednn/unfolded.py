"""Convolution as a product of matrices, which reads OIHW weights as they lie.

oneDNN's direct method rearranges the weights three times a step. Where the weights outweigh the
maps, it is cheaper to rearrange the maps.
"""

from dataclasses import dataclass
from math import prod
from typing import Any

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.kernels import elementwise, patches
from ppcomo.onednn.kernels.pooling import Axis
from ppcomo.onednn.primitives import Layout, matmul


@dataclass(frozen=True)
class Unfolded(Convolution):
    """For training: it has no epilogue. It has no groups either."""

    def pack(self, weight: Buffer) -> Buffer:
        return self._cast(weight)

    def forward(
        self, x: Buffer, packed: Buffer, bias: Buffer | None = None, residual: Buffer | None = None
    ) -> Buffer:
        inputs, weights, outputs = self._matrices
        y = Buffer.empty(self.output_shape, self.dtype)
        matmul(inputs, weights.transpose(1, 0), outputs)(self._unfold(x), packed, y)
        return y

    def input_gradient(self, dy: Buffer, weight: Buffer) -> Buffer:
        inputs, weights, outputs = self._matrices
        if self._is_pointwise:
            dx = Buffer.empty(self.input_shape, self.dtype)
            matmul(outputs, weights, inputs)(dy, self.pack(weight), dx)
            return dx
        unfolded, dx = Buffer.empty(inputs.shape, self.dtype), Buffer.empty(self.input_shape)
        matmul(outputs, weights, inputs)(dy, self.pack(weight), unfolded)
        patches.fold(unfolded, dx, dx.shape[0], **self._windows)
        return self._cast(dx)

    def weight_gradient(self, x: Buffer, dy: Buffer, out: Buffer) -> None:
        inputs, weights, outputs = self._matrices
        gradient = weights._replace(dtype="float32")
        matmul(outputs.transpose(1, 0), inputs, gradient)(dy, self._unfold(x), out)

    def _unfold(self, x: Buffer) -> Buffer:
        if self._is_pointwise:
            return x
        unfolded = Buffer.empty(self._matrices[0].shape, self.dtype)
        patches.unfold(x, unfolded, x.shape[0], **self._windows)
        return unfolded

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
    def _matrices(self) -> list[Layout]:
        """The patches, the weights and the output."""
        *pixels, filters = self.output_shape
        rows, depth = prod(pixels), prod(self.weight_shape[1:])
        shapes = (rows, depth), (filters, depth), (rows, filters)
        return [Layout.dense(shape, self.dtype) for shape in shapes]

    @property
    def _windows(self) -> dict[str, Any]:
        sizes = self.input_shape[1:3], self.weight_shape[2:], self.stride, self.padding
        down, across = map(Axis, *sizes)
        return {"down": down, "across": across, "channels": self.input_shape[-1]}
