"""Paddle's operations in the graph's terms. A function takes the arguments of one in `_C_ops`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import ceil, prod
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ppcomo.graph.interception import tensors_in
from ppcomo.graph.nodes import Shape, Window
from ppcomo.graph.recording import Recorder, Result, Unsupported

Operand = Any
"""A tensor or a `Result`; in element-wise operations, also a number."""


def record(r: Recorder, name: str, arguments: tuple, options: dict[str, Any]) -> Any:
    """Adds the nodes for a call, and returns `Result`s where Paddle returns tensors."""
    if name not in OPERATIONS:
        raise Unsupported("no kernel")
    if options:
        options = {key: it for key, it in options.items() if it is not None and key != "name"}
    count = len(r.graph.nodes)
    try:
        return OPERATIONS[name](r, *arguments, **options)
    except Unsupported:
        r.forget_from(count)
        raise
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError):
        r.forget_from(count)  # If they are wrong, Paddle will say how.
        raise Unsupported("no kernel for these arguments") from None


def require(condition: Any, setting: str) -> None:
    if not condition:
        raise Unsupported(f"no kernel for this {setting}")


def _window(x: Operand, kernel: Any, stride: Any, padding: Any, rule: str, **rest: Any) -> Window:
    if rule == "SAME":
        axes = zip(x.shape[2:], kernel, stride, strict=True)
        totals = [max((ceil(n / step) - 1) * step + k - n, 0) for n, k, step in axes]
        padding = [side for total in totals for side in (total // 2, total - total // 2)]
        rest.pop("dilation", None)
    elif rule == "VALID":
        padding = 0, 0
    before, after = (padding, padding) if len(padding) == 2 else (padding[::2], padding[1::2])
    require(min(padding) >= 0, "padding")
    return Window(tuple(kernel), tuple(stride), tuple(before), tuple(after), **rest)


def _conv(
    r: Recorder,
    x: Operand,
    weight: Operand,
    stride: Shape,
    padding: Shape,
    rule: str,
    dilation: Shape,
    groups: int,
    layout: str,
) -> Result:
    require(layout == "NCHW", "data format")
    (batch, channels, *size), (filters, depth, *kernel) = x.shape, weight.shape
    window = _window(x, kernel, stride, padding, rule, dilation=tuple(dilation))
    shape = batch, filters, *window.output_size(tuple(size))
    require(channels == depth * groups and filters % groups == 0 and min(shape) > 0, "shape")
    return r.add("conv", (x, weight), shape, window, groups)


def _depthwise_conv(r: Recorder, *arguments: Any) -> Result:
    *first, groups, dilation, layout = arguments
    return _conv(r, *[*first, dilation, groups, layout])


def _batch_norm(r: Recorder, x: Operand, mean: Tensor, variance: Tensor, *rest: Any) -> tuple:
    weight, bias, evaluates, momentum, epsilon, layout, frozen, never_frozen = rest
    shape = x.shape
    require(layout in ("NCHW", "AnyLayout"), "data format")
    require(all(it is None or it.shape == shape[1:2] for it in (mean, weight, bias)), "shape")
    from_batch = not frozen and (never_frozen or not evaluates)
    # In these two cases, Paddle's forward or backward pass departs from the formula.
    require(not from_batch or (not evaluates and prod(shape) > shape[1]), "use of the batch")
    affine = 1 if weight is None else weight, 0 if bias is None else bias
    operands = x, mean, variance, *affine, epsilon, momentum
    return r.add("batch_norm", operands, shape, from_batch), *[None] * 5


def _pool(
    r: Recorder, x: Operand, kernel: Any, stride: Shape, padding: Shape, *rest: Any
) -> Result:
    ceil_mode, exclusive, layout, kind, whole, adaptive, rule = rest
    require(layout == "NCHW" and not whole, "data format")
    batch, channels, *size = x.shape
    if adaptive:
        pairs = list(zip(size, map(int, kernel), strict=True))
        require(all(n % count == 0 for n, count in pairs), "adaptive size")
        kernel = stride = tuple(n // count for n, count in pairs)
    window = _window(x, kernel, stride, padding, rule, ceil_mode=ceil_mode)
    padded = any(window.padding + window.padding_after)
    if kind == "avg" and not padded and window.kernel == tuple(size):
        return _global_avg_pool(r, x)
    counts = window.output_size(tuple(size))
    for n, count, k, step, before in zip(size, counts, *window[:3], strict=True):
        require(before < k and 0 <= (count - 1) * step < n + before, "padding")
    if not padded and window.kernel == window.stride == (1, 1):
        return _elementwise("identity", r, x)
    return r.add(f"{kind}_pool", [x], (batch, channels, *counts), window, not exclusive)


def _global_avg_pool(r: Recorder, x: Operand) -> Result:
    return r.add("global_avg_pool", [x], (*x.shape[:2], 1, 1))


def _mean(r: Recorder, x: Operand, axis: Any, keepdim: bool) -> Result:
    rank = len(x.shape)
    require(rank == 4 and sorted(np.ravel(axis) % rank) == [2, 3], "choice of axes")
    means = _global_avg_pool(r, x)
    return means if keepdim else _reshape(r, means, means.shape[:2])


def _matmul(
    r: Recorder, x: Operand, y: Operand, transpose_x: bool = False, transpose_y: bool = False
) -> Result:
    require(not transpose_x and not transpose_y, "transposition")
    require(len(x.shape) == len(y.shape) == 2 and x.shape[1] == y.shape[0], "shape")
    return r.add("matmul", (x, y), (x.shape[0], y.shape[1]))


def _linear(r: Recorder, x: Operand, weight: Operand, bias: Operand) -> Result:
    product = _matmul(r, x, weight)
    return product if bias is None else _elementwise("add", r, product, bias)


def _elementwise(op: str, r: Recorder, *operands: Operand, **named: Operand) -> Result:
    require(named.keys() <= {"x", "y"}, "option")
    operands += tuple(named[key] for key in sorted(named))
    shapes = {tuple(it.shape) for it in operands if hasattr(it, "shape")}
    return r.add(op, operands, shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes))


def _unary(op: str) -> Callable[..., Result]:
    return lambda r, x, name=None: _elementwise(op, r, x)


def _reflected(op: str) -> Callable[..., Result]:
    return lambda r, y, x: _elementwise(op, r, x, y)


_add, _multiply, _hardtanh = (partial(_elementwise, op) for op in ("add", "multiply", "hardtanh"))


def _scale(r: Recorder, x: Operand, scale: Operand, bias: float, bias_last: bool = True) -> Result:
    require(bias_last, "order")
    product = _multiply(r, x, scale)
    return _add(r, product, bias) if bias else product


def _divide(r: Recorder, x: Operand, y: Operand) -> Result:
    if isinstance(y, int | float):
        return _multiply(r, x, 1 / y)
    return _elementwise("divide", r, x, y)


def _gelu(r: Recorder, x: Operand, approximate: Any = False, name: Any = None) -> Result:
    require(approximate in (False, "none"), "approximation")
    return _elementwise("gelu", r, x)


def _prelu(r: Recorder, x: Operand, slopes: Operand, layout: str, _mode: str) -> Result:
    require(layout == "NCHW", "data format")
    slopes = _reshape(r, slopes, [1, -1] + [1] * (len(x.shape) - 2))
    return _elementwise("prelu", r, x, slopes)


def _cast(r: Recorder, x: Operand, dtype: Any) -> Result:
    require(dtype == x.dtype, "dtype")
    return _elementwise("identity", r, x)


def _dropout(r: Recorder, x: Operand, *settings: Any) -> Result | tuple[Result, None]:
    _, rate, evaluates, mode, *_ = settings
    if not evaluates:  # Paddle draws the mask, so a seed gives the same one as without a graph.
        drawn = paddle._C_ops.dropout(paddle.ones(x.shape, x.dtype), *settings)
        result = _multiply(r, x, tensors_in(drawn)[0])
    elif mode == "upscale_in_train":
        result = _elementwise("identity", r, x)
    else:
        result = _multiply(r, x, 1 - rate)
    return (result, None) if paddle.__version__.startswith("2.") else result


def _reshape(r: Recorder, x: Operand, shape: Sequence[Any]) -> Result:
    sizes = [int(size) or x.shape[axis] for axis, size in enumerate(shape)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = prod(x.shape) // -prod(sizes)
    require(prod(sizes) == prod(x.shape) and min(sizes, default=1) > 0, "shape")
    return r.add("reshape", [x], sizes)


def _like_numpy(move: Callable[..., np.ndarray], x: Operand, *arguments: Any) -> Shape:
    """The shape that numpy gives, worked out on an array without memory."""
    return move(np.broadcast_to(0, x.shape), *arguments).shape


def _flatten(r: Recorder, x: Operand, first: int, last: int) -> Result:
    shape = tuple(x.shape)
    return _reshape(r, x, (*shape[:first], -1, *shape[last:][1:]))


def _squeeze(r: Recorder, x: Operand, axes: Sequence[int]) -> Result:
    ones = tuple(it for it in axes or range(len(x.shape)) if x.shape[it] == 1)
    return _reshape(r, x, _like_numpy(np.squeeze, x, ones))


def _unsqueeze(r: Recorder, x: Operand, axes: Sequence[int]) -> Result:
    for axis in axes:
        x = _reshape(r, x, _like_numpy(np.expand_dims, x, axis))
    return x


def _transpose(r: Recorder, x: Operand, perm: Sequence[int]) -> Result:
    order = tuple(axis % len(perm) for axis in perm)
    return r.add("transpose", [x], _like_numpy(np.transpose, x, order), order)


def _channel_shuffle(r: Recorder, x: Operand, groups: int, layout: str) -> Result:
    require(layout == "NCHW", "data format")
    by_group = _reshape(r, x, (x.shape[0], groups, -1, *x.shape[2:]))
    return _reshape(r, _transpose(r, by_group, (0, 2, 1, 3, 4)), x.shape)


def _slice(r: Recorder, x: Operand, axis: int, start: int, stop: int) -> Result:
    shape = list(x.shape)
    require(0 <= start < stop <= shape[axis], "range")
    shape[axis] = stop - start
    return r.add("slice", [x], shape, axis % len(shape), start, stop)


def _index(r: Recorder, x: Operand, index: Any) -> Result:
    parts = index if isinstance(index, tuple) else (index,)
    require(all(isinstance(it, slice) and it.step in (None, 1) for it in parts), "index")
    result = _elementwise("identity", r, x)
    for axis, part in enumerate(parts):
        start, stop, _ = part.indices(x.shape[axis])
        if stop - start != x.shape[axis]:
            result = _slice(r, result, axis, start, stop)
    return result


def _split(r: Recorder, x: Operand, sections: int | Sequence[int], axis: int) -> list[Result]:
    size = x.shape[axis]
    sizes = [size // sections] * sections if isinstance(sections, int) else list(map(int, sections))
    sizes = [size - sum(sizes) - 1 if it == -1 else it for it in sizes]
    require(sum(sizes) == size, "shape")
    return [_slice(r, x, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]


def _concat(r: Recorder, parts: Sequence[Operand], axis: int) -> Result:
    shapes = [tuple(it.shape) for it in parts]
    axis = range(len(shapes[0]))[axis]
    [(before, after)] = {(it[:axis], it[axis + 1 :]) for it in shapes}
    return r.add("concat", parts, (*before, sum(it[axis] for it in shapes), *after), axis)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "conv2d": _conv,
    "depthwise_conv2d": _depthwise_conv,
    "batch_norm": _batch_norm,
    "pool2d": _pool,
    "mean": _mean,
    "linear": _linear,
    **dict.fromkeys(["matmul", "__matmul__"], _matmul),
    **{it: partial(_elementwise, it) for it in ("add", "subtract", "multiply", "divide")},
    **{it: partial(_elementwise, it) for it in ("maximum", "minimum", "clip", "leaky_relu")},
    **dict.fromkeys(["__add__", "__radd__"], _add),
    **dict.fromkeys(["__mul__", "__rmul__"], _multiply),
    "__sub__": partial(_elementwise, "subtract"),
    "__rsub__": _reflected("subtract"),
    "__truediv__": _divide,
    "__rtruediv__": _reflected("divide"),
    "scale": _scale,
    "add_n": lambda r, terms: reduce(partial(_add, r), terms[1:], _unary("identity")(r, terms[0])),
    **{it: _unary(it) for it in ("relu", "hardswish", "sigmoid", "swish", "tanh", "detach")},
    **{it: _unary(it) for it in ("exp", "log", "sqrt", "abs")},
    **{f"legacy.{it}": _unary(it) for it in ("relu", "sigmoid", "swish", "tanh")},
    "legacy.hard_swish": _unary("hardswish"),
    "silu": _unary("swish"),
    "gelu": _gelu,
    "prelu": _prelu,
    "log1p": lambda r, x: _elementwise("log", r, _add(r, x, 1)),
    "relu6": lambda r, x: _hardtanh(r, x, 0, 6),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda r, x, slope, offset: _hardtanh(r, _scale(r, x, slope, offset), 0, 1),
    **dict.fromkeys(["assign", "clone", "contiguous"], _unary("identity")),
    "_tensor_use_gpudnn": lambda r, x, _: _elementwise("identity", r, x),
    "cast": _cast,
    "dropout": _dropout,
    "reshape": _reshape,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose": _transpose,
    "channel_shuffle": _channel_shuffle,
    "_getitem_dygraph": _index,
    **dict.fromkeys(["split", "split_with_num"], _split),
    "concat": _concat,
}
