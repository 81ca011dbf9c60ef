"""Finds the oneDNN that Paddle ships, and the OpenMP runtime that it runs on."""

import ctypes
import platform
from ctypes import CDLL, POINTER, byref, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import paddle

LIBRARIES = Path(paddle.__file__).parent / "libs"
DNNL = LIBRARIES / "libdnnl.so.3"

# Constants of oneDNN's C interface, which holds within a major version.
_CPU = _IN_ORDER = 1
_FLOAT32, _FORWARD_TRAINING, _QUERY_SCRATCH_BYTES = 3, 64, 6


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
    return library


def call(name: str, *arguments: Any) -> None:
    """Call `dnnl_<name>`, and raise if it fails."""
    if status := getattr(dnnl(), f"dnnl_{name}")(*arguments):
        raise RuntimeError(f"oneDNN's {name} failed: {dnnl().dnnl_status2str(status).decode()}")


class Handle(c_void_p):
    """Owns an object of oneDNN's, made by `dnnl_<kind>_create` or by `maker`."""

    def __init__(self, kind: str, *arguments: Any, maker: str | None = None) -> None:
        self._destroy = getattr(dnnl(), f"dnnl_{kind}_destroy")
        call(maker or f"{kind}_create", byref(self), *arguments)

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)


def dims(*sizes: int) -> ctypes.Array:
    return (c_int64 * 12)(*sizes)


@cache
def engine() -> Handle:
    return Handle("engine", _CPU, c_size_t(0))


def new_stream() -> Handle:
    return Handle("stream", engine(), _IN_ORDER)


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
    shape = 2, dims(1024, 64), _FLOAT32, None
    data = Handle("memory_desc", *shape, maker="memory_desc_create_with_strides")
    arguments = engine(), _FORWARD_TRAINING, data, data, c_float(1e-5), 0, None
    maker = "batch_normalization_forward_primitive_desc_create"
    norm = Handle("primitive_desc", *arguments, maker=maker)
    size = c_int64()
    call("primitive_desc_query", norm, _QUERY_SCRATCH_BYTES, 0, byref(size))
    return size.value


def _version() -> str:
    return ".".join(map(str, dnnl().dnnl_version().contents))
