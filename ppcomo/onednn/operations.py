"""Differentiable operations on maps. Each runs forward and records its backward step."""

from itertools import accumulate

import numpy as np
from paddle import Tensor, nn

from ppcomo.onednn.buffer import ITEM_SIZES, Buffer, view
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.kernels import elementwise, windows
from ppcomo.onednn.library import MemoryDesc, matmul, reorder
from ppcomo.onednn.tape import Map, Tape


def convolve(tape: Tape, x: Map, conv: Convolution, weight: Tensor) -> Map:
    def backward(dy: Buffer) -> None:
        if tape.trains(weight):
            conv.weight_gradient(x.data, dy, tape.new_gradient(weight))
        if x.gradient:
            x.gradient.add(conv.input_gradient(dy, Buffer.of_tensor(weight)))

    y = conv.forward(x.data, conv.pack(Buffer.of_tensor(weight)))
    return tape.record(y, backward, x, weight)


def pool(tape: Tape, x: Map, down: windows.Axis, across: windows.Axis, average: bool) -> Map:
    shape, to_x = x.data.shape, x.gradient
    batch, _, _, channels = shape
    if min(down.windows, across.windows) < 1:
        raise ValueError(f"a map of {down.size} x {across.size} is too small for its pooling")
    y = Buffer.empty((batch, down.windows, across.windows, channels), x.data.dtype)
    winners = Buffer.empty(y.shape, "uint8") if to_x and not average else None
    w = windows.Windows(down, across, channels)
    windows.pool(x.data, y, winners, batch, w=w, mean=average)

    def backward(dy: Buffer) -> None:
        dx = Buffer.empty(shape, dy.dtype)
        windows.pool_gradient(dy, dx, winners, batch, w=w)
        if to_x:
            to_x.add(dx)

    return tape.record(y, backward, x)


def concatenate(tape: Tape, parts: list[Map]) -> Map:
    """Joins maps along the channels."""
    shapes, gradients = [part.data.shape for part in parts], [part.gradient for part in parts]
    if len({shape[:-1] for shape in shapes}) > 1:
        raise ValueError(f"branches of different sizes can't be joined: NHWC {shapes}")
    *starts, channels = accumulate((shape[-1] for shape in shapes), initial=0)
    dtype = parts[0].data.dtype
    y = Buffer.empty((*shapes[0][:-1], channels), dtype)
    rows = y.size // channels
    apart = [MemoryDesc.dense((rows, shape[-1]), dtype) for shape in shapes]
    joined = [layout._replace(strides=(channels, 1)) for layout in apart]

    def columns(whole: Buffer, index: int) -> Buffer:
        return Buffer((), dtype, whole.address + starts[index] * ITEM_SIZES[dtype], whole)

    def backward(dy: Buffer) -> None:
        for index, gradient in enumerate(gradients):
            if gradient:
                dx = Buffer.empty(shapes[index], dtype)
                reorder(joined[index], apart[index])(columns(dy, index), dx)
                gradient.add(dx)

    for index, part in enumerate(parts):
        reorder(apart[index], joined[index])(part.data, columns(y, index))
    return tape.record(y, backward, *parts)


def mask(tape: Tape, x: Map, factors: Buffer) -> Map:
    """x times constant `factors` of the same shape."""
    y, to_x = x.data.like(), x.gradient
    elementwise.multiply(x.data, factors, y, y.size)

    def backward(dy: Buffer) -> None:
        elementwise.multiply(dy, factors, dy, dy.size)
        if to_x:
            to_x.add(dy)

    return tape.record(y, backward, x)


def channel_means(tape: Tape, x: Map) -> Map:
    """A float32 map of one pixel."""
    shape, dtype, to_x = x.data.shape, x.data.dtype, x.gradient
    batch, pixels, channels = extent = _extent(x.data)
    sums = Buffer.empty((batch, 1, 1, channels))
    elementwise.sum_pixels(x.data, None, sums, *extent)

    def backward(dy: Buffer) -> None:
        dx = Buffer.empty(shape, dtype)
        elementwise.spread(Buffer.of_array(np.asarray(dy) / pixels), None, dx, *extent)
        if to_x:
            to_x.add(dx)

    return tape.record(Buffer.of_array(np.asarray(sums) / pixels), backward, x)


def gate(tape: Tape, x: Map, logits: Map) -> Map:
    """x times the sigmoid of `logits`, a float32 map of one pixel."""
    gates = 0.5 + 0.5 * np.tanh(0.5 * np.asarray(logits.data))
    y, extent = x.data.like(), _extent(x.data)
    if gates.shape[-1] != y.shape[-1]:
        raise ValueError(f"{gates.shape[-1]} gates can't scale {y.shape[-1]} channels")
    elementwise.spread(Buffer.of_array(gates), x.data, y, *extent)

    def backward(dy: Buffer) -> None:
        if logits.gradient:
            sums = logits.data.like()
            elementwise.sum_pixels(dy, x.data, sums, *extent)
            logits.gradient.add(Buffer.of_array(np.asarray(sums) * gates * (1 - gates)))
        if x.gradient:
            elementwise.spread(Buffer.of_array(gates), dy, dy, *extent)
            x.gradient.add(dy)

    return tape.record(y, backward, x, logits)


def linear(tape: Tape, x: Map, layer: nn.Linear) -> Map:
    """A linear layer on a float32 map of one pixel."""
    batch, (inputs, outputs) = x.data.shape[0], layer.weight.shape
    if x.data.shape[-1] != inputs:
        raise ValueError(f"a linear layer of {inputs} inputs was given {x.data.shape[-1]}")
    xs, ws, ys = map(MemoryDesc.dense, ((batch, inputs), (inputs, outputs), (batch, outputs)))
    y = Buffer.empty((batch, 1, 1, outputs))
    matmul(xs, ws, ys)(x.data, Buffer.of_tensor(layer.weight), y)
    if layer.bias is not None:
        np.asarray(y)[...] += view(layer.bias)

    def backward(dy: Buffer) -> None:
        tape.add_gradient(layer.bias, np.asarray(dy).sum(axis=(0, 1, 2)))
        if tape.trains(layer.weight):
            matmul(xs.transpose(1, 0), ys, ws)(x.data, dy, tape.new_gradient(layer.weight))
        if x.gradient:
            dx = x.data.like()
            matmul(ys, ws.transpose(1, 0), xs)(dy, Buffer.of_tensor(layer.weight), dx)
            x.gradient.add(dx)

    return tape.record(y, backward, x, layer.weight, layer.bias)


def _extent(x: Buffer) -> tuple[int, int, int]:
    batch, height, width, channels = x.shape
    return batch, height * width, channels
