"""The oneDNN that Paddle ships, the OpenMP runtime that it runs on, and its primitives."""

from __future__ import annotations

import ctypes
import platform
import threading
from collections.abc import Callable
from ctypes import CDLL, POINTER, byref, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache, lru_cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from ppcomo.onednn import schedule
from ppcomo.onednn.buffer import Buffer

LIBRARIES = Path(paddle.__file__).parent / "libs"
DNNL = LIBRARIES / "libdnnl.so.3"
CACHED_PRIMITIVES = 64
"""Of each kind. A plan holds its own, so these only spare making one again for a like layer."""
# oneDNN's plain ReLU turns NaN into 0. A leak far below rounding error lets it through.
_RELU_LEAK = 2.0**-64

# Constants of oneDNN's C interface, which holds within a major version.
_CPU = _IN_ORDER = _ANY_FORMAT = _USER_SCRATCHPAD = 1
FORWARD_TRAINING, _QUERY_SCRATCH_BYTES, _QUERY_ARGUMENT = 64, 6, 255
_ELTWISE_RELU, _BINARY_ADD = 0x20, 0x1FFF0
_DATA_TYPES = {"bfloat16": 2, "float32": 3}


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


class Isa(IntEnum):
    AVX2 = 0x7
    AVX512 = 0x27
    AVX512_BF16 = 0xE7
    AMX = 0xFEF


@cache
def unavailable_reason() -> str | None:
    """Why these kernels can't run here, or None if they can."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return f"they need Linux on x86-64, not {platform.system()} on {platform.machine()}"
    if not DNNL.exists():
        return "this build of Paddle ships no oneDNN 3"
    if not find_spec("llvmlite"):
        return "llvmlite is not installed"
    try:
        if not _version().startswith("3."):
            return f"oneDNN {_version()} is an unknown version"
        if not has(Isa.AVX2):
            return "the processor has no AVX2"
        openmp()
    except (OSError, RuntimeError) as error:
        return str(error)
    return None


def supports_bf16() -> bool:
    """Whether the processor computes in bfloat16 natively."""
    return unavailable_reason() is None and has(Isa.AVX512_BF16)


def has(isa: Isa) -> bool:
    return dnnl().dnnl_get_effective_cpu_isa() & isa == isa


def set_threads(count: int) -> None:
    """Set how many threads serve the kernels that the calling thread starts."""
    openmp().omp_set_num_threads(count)


def threads() -> int:
    return openmp().omp_get_max_threads()


def describe() -> str:
    return f"oneDNN {_version()}, {threads()} thread{'s' * (threads() != 1)}"


@cache
def dnnl() -> CDLL:
    library = CDLL(str(DNNL))
    library.dnnl_version.restype = POINTER(c_int * 3)
    library.dnnl_status2str.restype = ctypes.c_char_p
    library.dnnl_memory_desc_get_size.restype = c_size_t
    library.dnnl_primitive_desc_query_md.restype = c_void_p
    library.dnnl_memory_set_data_handle.argtypes = c_void_p, c_void_p
    return library


def call(name: str, *arguments: Any) -> None:
    """Call `dnnl_<name>`, and raise if it fails."""
    if status := getattr(dnnl(), f"dnnl_{name}")(*arguments):
        raise RuntimeError(f"oneDNN's {name} failed: {dnnl().dnnl_status2str(status).decode()}")


class Handle(c_void_p):
    """Owns the object that `dnnl_<create>` makes."""

    def __init__(self, create: str, *arguments: Any) -> None:
        kind = "primitive_desc" if "primitive_desc" in create else create.split("_create")[0]
        self._destroy = getattr(dnnl(), f"dnnl_{kind}_destroy")
        call(create, byref(self), *arguments)

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)


def dims(*sizes: int) -> ctypes.Array:
    return (c_int64 * 12)(*sizes)


@cache
def engine() -> Handle:
    # oneDNN's own cache would keep a thousand of the primitives that ours has dropped.
    call("set_primitive_cache_capacity", 64)
    return Handle("engine_create", _CPU, c_size_t(0))


@cache
def openmp() -> CDLL:
    """The OpenMP runtime that oneDNN is bound to.

    A process often holds several, and the order of imports decides which one that is: PyTorch's,
    Paddle's or the system's. So turn the thread count of each, and see which oneDNN follows.
    """
    for path in (None, LIBRARIES / "libiomp5.so", DNNL):
        if path and not path.exists():
            continue
        runtime = CDLL(str(path) if path else None)
        if hasattr(runtime, "GOMP_parallel"):
            before = runtime.omp_get_max_threads()
            sizes = set()
            for count in (1, 64):
                runtime.omp_set_num_threads(count)
                sizes.add(_scratch_bytes())
            runtime.omp_set_num_threads(before)
            if len(sizes) > 1:
                return runtime
    raise RuntimeError("oneDNN follows none of the known OpenMP runtimes")


def _scratch_bytes() -> int:
    """The scratch memory of some batch norm, which grows with oneDNN's thread count."""
    data = MemoryDesc.dense((1024, 64)).describe()
    arguments = engine(), FORWARD_TRAINING, data, data, c_float(1e-5), 0, None
    norm = Handle("batch_normalization_forward_primitive_desc_create", *arguments)
    size = c_int64()
    call("primitive_desc_query", norm, _QUERY_SCRATCH_BYTES, 0, byref(size))
    return size.value


def _version() -> str:
    return ".".join(map(str, dnnl().dnnl_version().contents))


class MemoryDesc(NamedTuple):
    """How an array lies in memory. Without `strides`, a primitive chooses."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None

    @staticmethod
    def dense(shape: tuple[int, ...], dtype: str = "float32") -> MemoryDesc:
        strides = [1]
        for size in reversed(shape[1:]):
            strides.insert(0, strides[0] * size)
        return MemoryDesc(shape, dtype, tuple(strides))

    @staticmethod
    def nhwc(shape: tuple[int, ...], dtype: str) -> MemoryDesc:
        """A dense NHWC map, with its axes in oneDNN's order, NCHW."""
        return MemoryDesc.dense(shape, dtype).transpose(0, 3, 1, 2)

    def transpose(self, *axes: int) -> MemoryDesc:
        strides = self.strides and tuple(self.strides[axis] for axis in axes)
        return MemoryDesc(tuple(self.shape[axis] for axis in axes), self.dtype, strides)

    def describe(self) -> Handle:
        head = len(self.shape), dims(*self.shape), _DATA_TYPES[self.dtype]
        if self.strides is None:
            return Handle("memory_desc_create_with_tag", *head, _ANY_FORMAT)
        return Handle("memory_desc_create_with_strides", *head, dims(*self.strides))


class _Binding(ctypes.Structure):
    _fields_ = (("argument", c_int), ("memory", c_void_p))


class Primitive:
    """One operation on fixed shapes. Call it with a buffer for each of its `roles`."""

    def __init__(self, kind: str, arguments: tuple, roles: list[Arg], *post_ops: Any) -> None:
        self._kind, attributes = kind, _attributes(*post_ops)
        self.description = Handle(f"{kind}_primitive_desc_create", *arguments, attributes)
        self._primitive = Handle("primitive_create", self.description)
        self._stream = Handle("stream_create", engine(), _IN_ORDER)
        self._scratch_bytes = self._bytes(Arg.SCRATCHPAD)
        roles = [*roles, Arg.SCRATCHPAD] if self._scratch_bytes else roles
        self._memories = [Handle("memory_create", self.layout(it), engine(), None) for it in roles]
        self._bindings = (_Binding * len(roles))(*map(_Binding, roles, self._memories))
        self._lock = threading.Lock()

    def __call__(self, *buffers: Buffer) -> None:
        if self._scratch_bytes:
            buffers = *buffers, Buffer.empty((self._scratch_bytes,), "uint8")
        schedule.launch(self._kind, lambda _: self._run, buffers)

    def _run(self, words: int) -> None:
        addresses = (c_int64 * len(self._memories)).from_address(words)
        bind, bindings = dnnl().dnnl_memory_set_data_handle, self._bindings
        with self._lock:
            for memory, address in zip(self._memories, addresses, strict=True):
                bind(memory, address)
            call("primitive_execute", self._primitive, self._stream, len(bindings), bindings)

    def layout(self, role: Arg) -> c_void_p:
        """The layout that this primitive chose for an argument."""
        query = dnnl().dnnl_primitive_desc_query_md
        return c_void_p(query(self.description, _QUERY_ARGUMENT, int(role)))

    def allocate(self, role: Arg) -> Buffer:
        return Buffer.empty((self._bytes(role),), "uint8")

    def _bytes(self, role: Arg) -> int:
        return dnnl().dnnl_memory_desc_get_size(self.layout(role))


def _attributes(residual: MemoryDesc | None = None, relu: bool = False) -> Handle:
    """The post-ops: add a `residual`, then apply `relu`."""
    post_ops = Handle("post_ops_create")
    if residual:
        call("post_ops_append_binary", post_ops, _BINARY_ADD, residual.describe())
    if relu:
        call("post_ops_append_eltwise", post_ops, _ELTWISE_RELU, c_float(_RELU_LEAK), c_float(0))
    attributes = Handle("primitive_attr_create")
    call("primitive_attr_set_post_ops", attributes, post_ops)
    # Otherwise each cached primitive may hold scratch memory of its own.
    call("primitive_attr_set_scratchpad_mode", attributes, _USER_SCRATCHPAD)
    return attributes


def cached(make: Callable[..., Primitive]) -> Callable[..., Primitive]:
    """Keep what `make` returns, by its arguments and the thread count that it was planned for."""
    make_for = lru_cache(CACHED_PRIMITIVES)(lambda _threads, *arguments: make(*arguments))
    return wraps(make)(lambda *arguments: make_for(threads(), *arguments))


@cached
def reorder(
    source: MemoryDesc | tuple[Primitive, Arg], to: MemoryDesc | tuple[Primitive, Arg]
) -> Primitive:
    """A copy between layouts and precisions. Either end may be a primitive's argument."""
    src, dst = (
        it.describe() if isinstance(it, MemoryDesc) else it[0].layout(it[1]) for it in (source, to)
    )
    return Primitive("reorder", (src, engine(), dst, engine()), [Arg.SRC, Arg.DST])


@cached
def matmul(a: MemoryDesc, b: MemoryDesc, product: MemoryDesc) -> Primitive:
    arguments = engine(), a.describe(), b.describe(), None, product.describe()
    return Primitive("matmul", arguments, [Arg.SRC, Arg.WEIGHTS, Arg.DST])
