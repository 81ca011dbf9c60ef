"""Convolution, pooling and matrix products: the differentiable operations that are no formula."""

from dataclasses import replace
from functools import partial
from math import ceil, prod
from typing import Any

from ppcomo.graph.nodes import Window
from ppcomo.onednn import layout
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution
from ppcomo.onednn.formula import Formula, Shape, count, stored, total
from ppcomo.onednn.fusion import dense, filling, produce, store, sums
from ppcomo.onednn.kernels import pointwise, sliding
from ppcomo.onednn.library import Isa, MemoryDesc, has, matmul, threads
from ppcomo.onednn.methods import fastest
from ppcomo.onednn.schedule import IfRead
from ppcomo.onednn.tape import Map, Tape

LARGEST_DEPTHWISE, MOST_DEPTHWISE_COPIES = 7, 4
MOST_POINTWISE_WEIGHTS = 2**19
"""With more, each block of pixels would fetch them from far away, and oneDNN is faster."""


def convolve(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    return method_for(conv)(tape, x, weight, conv)


def method_for(conv: Convolution) -> Any:
    filters, depth, *kernel = conv.weight_shape
    sizes = zip(conv.padding, kernel, strict=True)
    is_pointwise = kernel == [1, 1] and not any(conv.padding + (conv.padding_after or ()))
    if is_pointwise and conv.stride != (1, 1):
        return _subsampled
    if is_pointwise and conv.groups == 1:
        if conv.input_shape[1:3] == (1, 1):
            return lambda tape, x, weight, _: multiply(tape, x, weight, filters, transposed=True)
        on_matrix_units = conv.dtype == "bfloat16" and has(Isa.AMX)
        if filters * depth <= MOST_POINTWISE_WEIGHTS and not on_matrix_units:
            return _pointwise
    elif depth == 1 < conv.groups and conv.dilation == (1, 1):
        is_small = max(conv.stride) <= 2 and all(pad < k <= LARGEST_DEPTHWISE for pad, k in sizes)
        if is_small and filters <= MOST_DEPTHWISE_COPIES * conv.groups:
            return _depthwise if filters == conv.groups else _depthwise_copies
    return on_stored_maps


def on_stored_maps(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    conv, data, weights = fastest(conv, threads()), dense(x.data, conv.dtype), dense(weight.data)

    def backward(gradient: Formula) -> list[Formula | None]:
        dy, d_weight = dense(gradient, conv.dtype), weights.like()
        if weight.learns:
            conv.weight_gradient(data, dy, d_weight)
        return [stored(conv.input_gradient(dy, weights)) if x.learns else None, stored(d_weight)]

    return tape.record(stored(conv.forward(data, conv.pack(weights))), backward, x, weight)


def _pointwise(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    filters, channels = conv.weight_shape[:2]
    weights, dtype = dense(weight.data), conv.dtype
    least = 2 if filters * channels < 2**18 else 4  # Each block reads all the weights.
    block = pointwise.ROWS * min(max(ceil(2**11 / (filters + channels) / pointwise.ROWS), least), 8)

    def prepare(product: pointwise.Product, transposed: bool) -> tuple[Buffer, Buffer]:
        packed = Buffer.empty((product.packed_size,))
        pointwise.pack(weights, packed, product=product, transposed=transposed)
        return packed, Buffer.empty((threads(), pointwise.scratch_size(block, channels, filters)))

    def backward(dy: Formula) -> list[Formula | None]:
        product = pointwise.Product(filters, channels, dtype)
        copies = Buffer.empty((threads(), filters, pointwise.padded(channels)))
        packed, scratch = prepare(product, transposed=False)
        given = filling(dy), *((filling(x.data), copies) if weight.learns else (None, None)), packed
        dx = _maybe(
            x, lambda after: pointwise.backward(*given, after, scratch, block, product=product)
        )
        return [dx, _weight_gradient(weight, total(copies, (filters, 1, 1, channels)))]

    product = pointwise.Product(channels, filters, dtype)
    (packed, scratch), before = prepare(product, transposed=True), filling(x.data)
    launch = partial(pointwise.forward, before, packed, product=product)
    y = produce(conv.output_shape, lambda after: launch(after, scratch, block))
    return tape.record(y, backward, x, weight)


def _subsampled(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    """A strided 1 x 1 convolution. oneDNN 3.6's own overruns its scratch memory on some."""
    x = pool(tape, x, Window((1, 1), conv.stride, (0, 0), (0, 0)), True, False)
    return convolve(tape, x, weight, replace(conv, input_shape=x.data.shape, stride=(1, 1)))


def _depthwise(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    channels, _, *kernel = conv.weight_shape
    w, sizes = _windows(x.data.shape, conv.output_shape, kernel, conv.stride, conv.padding)
    by_tap = layout.reshaped(weight.data, (1, *kernel, channels), "float32")
    weights = dense(by_tap, "float32")

    def backward(dy: Formula) -> list[Formula | None]:
        copies, scratch = Buffer.empty((threads(), *kernel, w.pitch)), _scratch(w, sizes)
        given = (
            filling(dy, every_row=False),
            *((filling(x.data), copies) if weight.learns else (None, None)),
        )
        launch = partial(sliding.depthwise_gradients, *given, weights, w=w)
        dx = _maybe(x, lambda after: launch(after, scratch, sizes))
        return [dx, _weight_gradient(weight, total(copies, by_tap.shape))]

    launch = partial(sliding.depthwise, filling(x.data, every_row=False), weights, w=w)
    y = produce(conv.output_shape, lambda after: launch(after, _scratch(w, sizes), sizes))
    return tape.record(y, backward, x, weight)


def _depthwise_copies(tape: Tape, x: Map, weight: Map, conv: Convolution) -> Map:
    """With several filters for each channel, as in a depthwise COMO layer."""
    filters, _, *kernel = conv.weight_shape
    channels, taps = conv.groups, prod(kernel)
    copies, single = filters // channels, replace(conv, weight_shape=(channels, 1, *kernel))
    by_channel = layout.reshape(tape, weight, (channels, 1, 1, copies * taps))
    parts = [layout.take(tape, by_channel, range(i * taps, (i + 1) * taps)) for i in range(copies)]
    y = layout.concatenate(tape, [_depthwise(tape, x, it, single) for it in parts])
    return layout.take(tape, y, [it % copies * channels + it // copies for it in range(filters)])


def pool(tape: Tape, x: Map, window: Window, average: bool, counts_padding: bool) -> Map:
    batch, *size, channels = x.data.shape
    shape = batch, *window.output_size(tuple(size)), channels
    w, sizes = _windows(x.data.shape, shape, *window[:3])
    winners = None if average else Buffer.empty(shape, "uint8")
    constants = {"w": w, "counts_padding": counts_padding}

    def backward(dy: Formula) -> list[Formula]:
        launch = partial(sliding.pool_gradient, filling(dy, every_row=False), winners, **constants)
        return [produce(x.data.shape, lambda after: launch(after, _scratch(w, sizes), sizes))]

    given = filling(x.data, every_row=False), winners and IfRead(winners)
    launch = partial(sliding.pool, *given, average=average, **constants)
    y = produce(shape, lambda after: launch(after, _scratch(w, sizes), sizes))
    return tape.record(y, backward, x)


def channel_means(tape: Tape, x: Map) -> Map:
    batch, height, width, _ = x.data.shape
    if height * width == 1:
        return x

    def mean(of: Formula) -> Formula:
        store(result := of / count(height * width))
        return result

    y = mean(*sums(x.data, images=batch))
    return tape.record(y, lambda dy: [mean(dy).spread(x.data.shape)], x)


def multiply(tape: Tape, x: Map, weight: Map, outputs: int, transposed: bool = False) -> Map:
    """Vectors by weights of [inputs, outputs], or their transpose, in float32."""
    data, weights = dense(x.data), dense(weight.data)
    batch, inputs = data.shape[0], data.shape[3]
    xs, ws, ys = map(MemoryDesc.dense, ((batch, inputs), (inputs, outputs), (batch, outputs)))
    if transposed:
        ws = MemoryDesc.dense((outputs, inputs)).transpose(1, 0)

    def backward(gradient: Formula) -> list[Formula | None]:
        dy, dx, d_weight = dense(gradient), data.like(), weights.like()
        if weight.learns and transposed:
            matmul(ys.transpose(1, 0), xs, ws.transpose(1, 0))(dy, data, d_weight)
        elif weight.learns:
            matmul(xs.transpose(1, 0), ys, ws)(data, dy, d_weight)
        if x.learns:
            matmul(ys, ws.transpose(1, 0), xs)(dy, weights, dx)
        return [stored(dx), stored(d_weight)]

    y = Buffer.empty((batch, 1, 1, outputs))
    matmul(xs, ws, ys)(data, weights, y)
    return tape.record(stored(y), backward, x, weight)


def _maybe(x: Map, launch: Any) -> Formula | None:
    """Launch a backward kernel, with a stage for the gradient of `x` if that needs one."""
    return produce(x.data.shape, launch) if x.learns else launch(None)


def _weight_gradient(weight: Map, gradient: Formula) -> Formula | None:
    return layout.reshaped(gradient, weight.data.shape, "float32") if weight.learns else None


def _windows(x: Shape, y: Shape, *settings: Any) -> tuple[sliding.Windows, sliding.Sizes]:
    down, across = map(sliding.Axis, *settings)
    return sliding.Windows(down, across, x[3]), sliding.Sizes(*x[1:3], *y[1:3])


def _scratch(w: sliding.Windows, sizes: sliding.Sizes) -> Buffer:
    return Buffer.empty((threads(), w.scratch_size(sizes.width)))
