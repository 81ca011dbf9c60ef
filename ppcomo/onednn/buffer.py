"""Memory that kernels read and write."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from paddle import Tensor

ITEM_SIZES = {"uint8": 1, "bfloat16": 2, "float32": 4, "float64": 8}
CACHE_LINE = 64

planning: ContextVar[Any] = ContextVar("planning", default=None)
"""The schedule that is being written. Meanwhile, new buffers get no memory and no kernel runs."""


@dataclass(eq=False, slots=True)
class Slot:
    """Bytes that get their address when a schedule runs. A buffer's own is relative to that."""

    size: int


@dataclass(slots=True)
class Buffer:
    """A dense array by its address. Maps are NHWC. `np.asarray` views any but bfloat16."""

    shape: tuple[int, ...]
    dtype: str
    address: int
    owner: object

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: str = "float32") -> Buffer:
        size = prod(shape) * ITEM_SIZES[dtype]
        if planning.get():
            return Buffer(shape, dtype, 0, Slot(size))
        memory = np.empty(size + CACHE_LINE, np.uint8)
        address = memory.ctypes.data
        return Buffer(shape, dtype, address + -address % CACHE_LINE, memory)

    @staticmethod
    def of_array(array: np.ndarray) -> Buffer:
        """`array` in float32, copied only if it has to be."""
        array = np.ascontiguousarray(array, np.float32)
        return Buffer(array.shape, "float32", array.ctypes.data, array)

    @staticmethod
    def of_tensor(tensor: Tensor) -> Buffer:
        """The memory of a float32 tensor, copied only if it is a strided view."""
        if not tensor.is_contiguous():
            tensor = tensor.detach().contiguous()
        return Buffer(tuple(tensor.shape), "float32", tensor.data_ptr(), tensor)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def like(self) -> Buffer:
        return Buffer.empty(self.shape, self.dtype)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if isinstance(self.owner, Slot):
            raise RuntimeError("a buffer in a schedule has no memory yet")
        typestr, data = np.dtype(self.dtype).str, (self.address, False)
        return {"version": 3, "shape": self.shape, "typestr": typestr, "data": data}


def view(tensor: Tensor) -> np.ndarray:
    """A float32 tensor's own memory as an array."""
    return np.asarray(Buffer.of_tensor(tensor))
