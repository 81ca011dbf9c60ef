"""Each way to convolve against a float64 definition, on shapes that fit no vector or tile."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from ppcomo import onednn
from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.convolution import Convolution, Epilogue, Im2col
from ppcomo.onednn.kernels import jit
from ppcomo.onednn.kernels.elementwise import copy
from ppcomo.onednn.kernels.values import LANES
from ppcomo.onednn.methods import Widened, fastest, widen
from ppcomo.onednn.schedule import Schedule
from ppcomo.onednn.winograd import Winograd

TOLERANCES = {"float32": 2e-5, "bfloat16": 8e-3}
DTYPES = ["float32", "bfloat16"] if onednn.supports_bf16() else ["float32"]


def winograd(tile):
    return partial(Winograd, forward_tile=tile, input_tile=tile, weight_tile=tile)


def cast(buffer, dtype):
    result = Buffer.empty(buffer.shape, dtype)
    copy(buffer, result, buffer.size)
    return result


def operands(conv):
    rng = np.random.default_rng(0)
    return [rng.normal(size=it) for it in (conv.input_shape, conv.weight_shape, conv.output_shape)]


def by_definition(conv, x, weight, dy):
    """The output, and the gradients of the input and of the weights."""
    if conv.groups > 1:
        parts = (
            np.split(x, conv.groups, 3),
            np.split(weight, conv.groups),
            np.split(dy, conv.groups, 3),
        )
        y, dx, dw = zip(*map(partial(by_definition, replace(conv, groups=1)), *parts), strict=True)
        return np.concatenate(y, 3), np.concatenate(dx, 3), np.concatenate(dw)
    (top, left), (bottom, right) = conv.padding, conv.padding_after or conv.padding
    padded = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)])
    (down, across), (high, wide) = conv.stride, conv.dilation
    reach = (weight.shape[2] - 1) * high + 1, (weight.shape[3] - 1) * wide + 1

    def windows(array):
        every = sliding_window_view(array, reach, (1, 2), writeable=True)
        return every[:, ::down, ::across, :, ::high, ::wide]

    dx = np.zeros_like(padded)
    for i, j in np.ndindex(weight.shape[2:]):
        windows(dx)[..., i, j] += dy @ weight[..., i, j]
    return (
        np.tensordot(windows(padded), weight, ([3, 4, 5], [1, 2, 3])),
        dx[:, top : top + x.shape[1], left : left + x.shape[2]],
        np.tensordot(dy, windows(padded), ([0, 1, 2], [0, 1, 2])),
    )


def assert_near(found, expected, dtype):
    error = np.asarray(cast(found, "float32")) - expected
    assert np.linalg.norm(error) < TOLERANCES[dtype] * np.linalg.norm(expected)


def assert_right(conv):
    x, weight, dy = operands(conv)
    expected = by_definition(conv, x, weight, dy)
    x, dy = (cast(Buffer.of_array(it), conv.dtype) for it in (x, dy))
    weight, gradient = Buffer.of_array(weight), Buffer.empty(weight.shape)
    conv.weight_gradient(x, dy, gradient)
    found = conv.forward(x, conv.pack(weight)), conv.input_gradient(dy, weight), gradient
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, conv.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    "method", [Convolution, Im2col, winograd(2), winograd(4)], ids=["direct", "im2col", "2", "4"]
)
def test_odd_shape(method, stride, dtype):
    assert_right(method((13, 15, 10, 21), (83, 21, 3, 3), dtype, (stride, stride), (1, 1)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"padding": (1, 1), "dilation": (2, 3)},
        {"padding": (2, 2), "dilation": (2, 2), "stride": (2, 1)},
        {"padding": (0, 0), "padding_after": (1, 1), "stride": (2, 2)},
        {"padding": (1, 1), "padding_after": (0, 2)},
    ],
    ids=str,
)
def test_dilation_and_uneven_padding(options, dtype):
    conv = Convolution((5, 14, 12, 67), (83, 67, 3, 3), dtype, **options)
    assert_right(conv)
    assert_right(fastest(conv, 2))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("batch", [1, 29])
def test_large_tiles_at_any_thread_count(batch, threads):
    onednn.set_threads(threads)
    assert_right(winograd(4)((batch, 11, 13, 16), (32, 16, 3, 3), "float32", padding=(1, 1)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("batch", [3, 87], ids=["filters on the fly", "filters in memory"])
def test_threads_share_panels(batch, stride, dtype):
    shapes = (batch, 5, 6, 147), (520, 147, 3, 3)
    assert_right(winograd(2)(*shapes, dtype, (stride, stride), (1, 1)))


@pytest.mark.parametrize("threads", [1, 3])
def test_huge_filters_in_several_blocks(threads):
    onednn.set_threads(threads)
    assert_right(winograd(4)((140, 4, 3, 210), (600, 210, 3, 3), "float32", (2, 2), (1, 1)))


@pytest.mark.parametrize(
    ("tile", "kernel", "options"),
    [
        (5, (3, 3), {"padding": (1, 1)}),
        (4, (3, 3), {"padding": (3, 0)}),
        (2, (3, 3), {"stride": (2, 2)}),
        (4, (3, 3), {"stride": (1, 2), "padding_after": (2, 1)}),
        (4, (5, 5), {"padding": (2, 2)}),
        (2, (5, 4), {"padding": (2, 1), "stride": (2, 2)}),
        (2, (2, 2), {"stride": (2, 2)}),
        (4, (1, 7), {"padding": (0, 3)}),
        (4, (7, 1), {"padding": (3, 1)}),
    ],
    ids=str,
)
def test_other_windows(tile, kernel, options):
    assert_right(winograd(tile)((5, 14, 11, 19), (35, 19, *kernel), "float32", **options))


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups(dtype):
    assert_right(winograd(4)((9, 11, 9, 63), (210, 21, 3, 3), dtype, padding=(1, 1), groups=3))


@pytest.mark.parametrize(
    "conv",
    [
        Convolution((4, 23, 24, 48), (48, 4, 3, 3), "float32", padding=(1, 1), groups=12),
        Convolution((4, 23, 24, 32), (32, LANES // 2, 3, 3), "float32", groups=64 // LANES),
        Convolution((4, 47, 50, 3), (64, 3, 7, 7), "float32", (2, 2), (3, 3)),
        *(Convolution((4, 95, 98, 3), (64, 3, 11, 11), it, (4, 4), (2, 2)) for it in DTYPES),
    ],
)
def test_few_channels_are_widened(conv):
    assert_right(Widened(**vars(conv), inner=winograd(4)(**vars(widen(conv)))))


@pytest.mark.parametrize("stride", [(2, 2), (3, 3), (4, 4), (1, 2), (4, 2), (5, 5)], ids=str)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_every_narrow_stem_is_widened(channels, stride):
    conv = Convolution((2, 19, 22, channels), (16, channels, 7, 7), "float32", stride, (3, 3))
    assert_right(Widened(**vars(conv), inner=widen(conv)))


def test_a_widened_convolution_in_a_schedule():
    """There, buffers have no memory yet when a method is called."""
    stem = Convolution((4, 47, 50, 3), (64, 3, 7, 7), "float32", (2, 2), (3, 3))
    conv = Widened(**vars(stem), inner=winograd(4)(**vars(widen(stem))))
    x, weight, dy = operands(conv)
    expected_y, _, expected_gradient = by_definition(conv, x, weight, dy)
    x, weight, dy = map(Buffer.of_array, (x, weight, dy))
    y, gradient, schedule = dy.like(), weight.like(), Schedule()
    with schedule.writing():
        copy(conv.forward(x, conv.pack(weight)), y, y.size)
        conv.weight_gradient(x, dy, gradient)
    sequence, _, size = schedule.finish(len(schedule.calls))
    sequence.run(Buffer.empty((size,), "uint8"), {})
    assert_near(y, expected_y, "float32")
    assert_near(gradient, expected_gradient, "float32")


def test_new_sizes_need_no_new_kernels(monkeypatch):
    def run(batch, height, width):
        assert_right(
            winograd(4)((batch, height, width, 16), (32, 16, 3, 3), "float32", (1, 1), (1, 1))
        )

    run(1, 4, 4)
    run(29, 11, 13)
    monkeypatch.setattr(jit, "_link", lambda *_: pytest.fail("a new kernel"))
    for size in [(1, 1, 1), (2, 1, 40), (7, 33, 2), (3, 17, 18), (9, 40, 37)]:
        run(*size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stride", [1, 2])
def test_im2col_pointwise(stride, dtype):
    assert_right(Im2col((3, 5, 4, 21), (35, 21, 1, 1), dtype, (stride, stride)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", [Convolution, winograd(2)], ids=["direct", "winograd"])
def test_epilogue(method, dtype):
    epilogue = Epilogue(bias=True, residual=True, relu=True)
    conv = method((3, 7, 6, 17), (37, 17, 3, 3), dtype, padding=(1, 1), epilogue=epilogue)
    x, weight, residual = operands(conv)
    bias = np.linspace(-5, 5, 37)
    expected = np.maximum(by_definition(conv, x, weight, residual)[0] + bias + residual, 0)
    x, residual = (cast(Buffer.of_array(it), dtype) for it in (x, residual))
    packed = conv.pack(Buffer.of_array(weight))
    assert_near(conv.forward(x, packed, Buffer.of_array(bias), residual), expected, dtype)


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "method"),
    [
        ((16, 32, 32, 64), (64, 64, 3, 3), Winograd),
        ((16, 2, 2, 512), (512, 512, 3, 3), Winograd),
        ((16, 32, 32, 64), (64, 64, 5, 5), Winograd),
        ((16, 2, 2, 512), (512, 512, 1, 1), Im2col),
        ((16, 32, 32, 3), (64, 3, 3, 3), Convolution),
        ((16, 32, 32, 64), (64, 64, 11, 11), Convolution),
    ],
)
def test_choice(input_shape, weight_shape, method):
    conv = Convolution(input_shape, weight_shape, "float32", padding=(1, 1))
    assert type(fastest(conv, 2)) is method
