"""oneDNN's primitives as Python callables. A bounded cache keeps them by shape."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from enum import IntEnum
from functools import lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.library import Handle, call, dims, dnnl, engine, new_stream, threads

CACHED_PRIMITIVES = 1024
_DATA_TYPES = {"bfloat16": 2, "float32": 3}
_ANY_FORMAT, _USER_SCRATCHPAD, _QUERY_ARGUMENT = 1, 1, 255
_ELTWISE_RELU, _BINARY_ADD = 0x20, 0x1FFF0
# oneDNN's plain ReLU turns NaN into 0. A leak far below rounding error lets it through.
_RELU_LEAK = 2.0**-64

P = ParamSpec("P")


class Arg(IntEnum):
    SRC = 1
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    RESIDUAL = 32768 | 2  # the second source of the first post-op


class Layout(NamedTuple):
    """How an array lies in memory. Without `strides`, a primitive chooses."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None

    @staticmethod
    def dense(shape: tuple[int, ...], dtype: str = "float32") -> Layout:
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return Layout(shape, dtype, tuple(strides))

    @staticmethod
    def nhwc(shape: tuple[int, ...], dtype: str) -> Layout:
        """A dense NHWC map, with its axes in oneDNN's order, NCHW."""
        return Layout.dense(shape, dtype).transpose(0, 3, 1, 2)

    def transpose(self, *axes: int) -> Layout:
        strides = self.strides and tuple(self.strides[axis] for axis in axes)
        return Layout(tuple(self.shape[axis] for axis in axes), self.dtype, strides)

    def describe(self) -> Handle:
        head = len(self.shape), dims(*self.shape), _DATA_TYPES[self.dtype]
        if self.strides is None:
            return Handle("memory_desc", *head, _ANY_FORMAT, maker="memory_desc_create_with_tag")
        maker = "memory_desc_create_with_strides"
        return Handle("memory_desc", *head, dims(*self.strides), maker=maker)


class _Binding(ctypes.Structure):
    _fields_ = (("argument", c_int), ("memory", c_void_p))


class Primitive:
    """One operation on fixed shapes. Call it with a buffer for each of its `roles`."""

    def __init__(self, kind: str, arguments: tuple, roles: list[Arg], **post_ops: Any) -> None:
        maker = f"{kind}_primitive_desc_create"
        self.description = Handle(
            "primitive_desc", *arguments, _attributes(**post_ops), maker=maker
        )
        self._primitive = Handle("primitive", self.description)
        self._stream = new_stream()
        roles = [*roles, Arg.SCRATCHPAD]
        self._memories = [Handle("memory", self.layout(role), engine(), None) for role in roles]
        self._bindings = (_Binding * len(roles))(*map(_Binding, roles, self._memories))
        self._scratch_bytes = self._bytes(Arg.SCRATCHPAD)
        self._lock = threading.Lock()

    def __call__(self, *buffers: Buffer) -> None:
        scratch = Buffer.empty((self._scratch_bytes,), "uint8")
        with self._lock:
            for memory, buffer in zip(self._memories, (*buffers, scratch), strict=True):
                call("memory_set_data_handle", memory, c_void_p(buffer.address))
            bindings = self._bindings
            call("primitive_execute", self._primitive, self._stream, len(bindings), bindings)

    def layout(self, role: Arg) -> c_void_p:
        """The layout that this primitive chose for an argument."""
        query = dnnl().dnnl_primitive_desc_query_md
        return c_void_p(query(self.description, _QUERY_ARGUMENT, int(role)))

    def allocate(self, role: Arg) -> Buffer:
        return Buffer.empty((self._bytes(role),), "uint8")

    def _bytes(self, role: Arg) -> int:
        return dnnl().dnnl_memory_desc_get_size(self.layout(role))


def _attributes(add: bool = False, residual: Layout | None = None, relu: bool = False) -> Handle:
    """The post-ops: `add` to what the output holds, add a `residual`, apply `relu`."""
    post_ops = Handle("post_ops")
    if add:
        call("post_ops_append_sum", post_ops, c_float(1), 0, 0)
    if residual:
        call("post_ops_append_binary", post_ops, _BINARY_ADD, residual.describe())
    if relu:
        call("post_ops_append_eltwise", post_ops, _ELTWISE_RELU, c_float(_RELU_LEAK), c_float(0))
    attributes = Handle("primitive_attr")
    call("primitive_attr_set_post_ops", attributes, post_ops)
    # Otherwise each cached primitive may hold scratch memory of its own.
    call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
    return attributes


def cached(make: Callable[P, Primitive]) -> Callable[P, Primitive]:
    """Keep what `make` returns, by its arguments and the thread count that it was planned for."""

    @lru_cache(CACHED_PRIMITIVES)
    def make_for(_threads: int, *args: Any, **kwargs: Any) -> Primitive:
        return make(*args, **kwargs)

    @wraps(make)
    def lookup(*args: P.args, **kwargs: P.kwargs) -> Primitive:
        return make_for(threads(), *args, **kwargs)  # type: ignore[arg-type]

    return lookup


@cached
def reorder(
    source: Layout | tuple[Primitive, Arg], to: Layout | tuple[Primitive, Arg]
) -> Primitive:
    """A copy between layouts and precisions. Either end may be a primitive's argument."""
    src, dst = (
        it.describe() if isinstance(it, Layout) else it[0].layout(it[1]) for it in (source, to)
    )
    return Primitive("reorder", (src, engine(), dst, engine()), [Arg.SRC, Arg.DST])


@cached
def matmul(a: Layout, b: Layout, product: Layout, add: bool = False) -> Primitive:
    arguments = engine(), a.describe(), b.describe(), None, product.describe()
    return Primitive("matmul", arguments, [Arg.SRC, Arg.WEIGHTS, Arg.DST], add=add)
