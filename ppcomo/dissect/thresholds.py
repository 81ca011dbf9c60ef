"""Each unit's threshold, found in one pass and in bounded memory."""

import math

import numpy as np

QUANTILE = 0.995
CAPACITY = 2**20
"""The distinct values that are kept, for all units together, before any is rounded."""
MAX_DROPPED_BITS = 15
"""Of float32's 23, so that rounding moves a value by less than 0.4%."""
_ZERO, _UNIT_SHIFT = 2**31, 32


class Thresholds:
    """`np.quantile` of each unit's activations, from a table that counts only the highest.

    It is exact while those fit in `capacity`. Beyond that they are rounded up, so that neighbours
    share a row. Rounding down would make active the plateau of a unit that saturates.
    """

    def __init__(self, units: int, values_per_unit: int, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._depth = (values_per_unit - 1) * (1 - QUANTILE)
        """How many values lie above the quantile; it is between two, unless this is whole."""
        self._floors = np.full((units, 1), -np.inf, np.float32)
        self._seen = 0
        self._dropped_bits = 0
        self._keys = np.empty(0, np.int64)
        self._counts = np.empty(0, np.int64)
        self._pending: list[np.ndarray] = []
        self._pending_size = 0

    @property
    def exact(self) -> bool:
        return not self._dropped_bits

    def add(self, maps: np.ndarray) -> None:
        """One image's activations: units x height x width, float32."""
        values = maps.reshape(len(maps), -1)
        self._seen += values.shape[1]
        high = np.flatnonzero(values > self._floors)
        self._pending.append(_to_keys(high // values.shape[1], values.ravel()[high]))
        self._pending_size += len(high)
        if self._pending_size > max(self._capacity // 16, len(self._keys) // 2):
            self._merge()

    def result(self) -> np.ndarray:
        self._merge()
        above, below = (
            _to_values(self._keys[self._rows_at(depth)]).astype(np.float64)
            for depth in (math.floor(self._depth), math.ceil(self._depth))
        )
        return (above + (below - above) * (self._depth % 1)).astype(np.float32)

    def _merge(self) -> None:
        keys = np.concatenate([self._keys, *self._pending])
        counts = np.concatenate([self._counts, np.ones(self._pending_size, np.int64)])
        self._pending, self._pending_size = [], 0
        order = keys.argsort()
        self._keys, self._counts = keys[order], counts[order]
        self._join_equal_rows()
        self._drop_low_rows()
        while len(self._keys) > self._capacity and self._dropped_bits < MAX_DROPPED_BITS:
            self._dropped_bits += 1
            self._join_equal_rows()

    def _join_equal_rows(self) -> None:
        keys = self._keys >> self._dropped_bits << self._dropped_bits
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._keys, self._counts = keys[firsts], np.add.reduceat(self._counts, firsts)

    def _drop_low_rows(self) -> None:
        """Once a unit has enough values above one, nothing lower can become its quantile."""
        if self._seen > (depth := math.ceil(self._depth)):
            lasts = self._rows_at(depth)
            self._floors[:, 0] = _to_values(self._keys[lasts])
            kept = np.arange(len(self._keys)) <= lasts[self._keys >> _UNIT_SHIFT]
            self._keys, self._counts = self._keys[kept], self._counts[kept]

    def _rows_at(self, depth: int) -> np.ndarray:
        """For each unit, the row of the value that has `depth` others before it."""
        starts = self._keys.searchsorted(np.arange(len(self._floors)) << _UNIT_SHIFT)
        through = self._counts.cumsum()
        return through.searchsorted(through[starts] - self._counts[starts] + depth, "right")


def _to_keys(units: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Integers that sort by unit, then from the highest value down. Clearing low bits rounds up."""
    magnitudes = np.abs(values).view(np.int32).astype(np.int64)
    return (units << _UNIT_SHIFT) + _ZERO + np.where(values < 0, magnitudes, -magnitudes)


def _to_values(keys: np.ndarray) -> np.ndarray:
    signed = _ZERO - keys % 2**_UNIT_SHIFT
    return np.copysign(np.abs(signed).astype(np.int32).view(np.float32), signed, dtype=np.float32)
