"""Kernel calls that are written down once and run many times, in memory that is laid out once."""

import ctypes
import mmap
import os
import struct
from bisect import insort
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppcomo.onednn.buffer import CACHE_LINE, Buffer, Slot, planning

Run = Callable[[int], None]
"""Takes the address of a call's arguments, which are a 64-bit word each."""

_STAGGER = 5 * CACHE_LINE
"""Maps that start a multiple of 4 kB apart would compete for the same sets of the cache."""


class IfRead(NamedTuple):
    """A kernel's result. Where nothing reads it, the kernel gets None and skips it."""

    buffer: Buffer


@dataclass(eq=False)
class Call:
    name: str
    link: Callable[[tuple], Run]
    """Takes the kinds of the arguments."""
    arguments: tuple
    overwrites: list[tuple[Slot, Slot]] = field(default_factory=list)
    """A result, and an operand that it may take the place of."""


def is_shown(name: str) -> bool:
    return name in os.environ.get("PPCOMO_SHOW", "").split(",")


def launch(name: str, link: Callable[[tuple], Run], arguments: tuple) -> None:
    """Add a call to the schedule that is being written, or else run it now."""
    if schedule := planning.get():
        schedule.add(Call(name, link, arguments))
    else:
        leaves: list[Any] = []
        run = link(flatten(arguments, leaves))
        words = (ctypes.c_int64 * len(leaves))(*map(_word, leaves))
        run(ctypes.addressof(words))


def flatten(argument: Any, leaves: list[Any], read: Collection[Slot] | None = None) -> Any:
    """The kind of `argument`. What is known only at run time is appended to `leaves`."""
    if isinstance(argument, IfRead):
        wanted = read is None or argument.buffer.owner in read
        return flatten(argument.buffer, leaves) if wanted else None
    if isinstance(argument, tuple | list):
        return type(argument), *[flatten(it, leaves, read) for it in argument]
    if type(argument) in (Buffer, int, float):
        leaves.append(argument)
        return getattr(argument, "dtype", type(argument))
    return argument


def _word(leaf: Buffer | float) -> int:
    if isinstance(leaf, float):
        return struct.unpack("q", struct.pack("d", leaf))[0]
    return leaf.address if isinstance(leaf, Buffer) else leaf


def _slots(arguments: Any, read: Collection[Slot] | None = None) -> list[Slot]:
    flatten(arguments, leaves := list[Any](), read)
    return [it.owner for it in leaves if isinstance(getattr(it, "owner", None), Slot)]


class Schedule:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.preamble: list[Call] = []
        """Calls that need nothing from the others, and run first."""
        self.outside: dict[Slot, None] = {}
        """Memory that the caller brings."""
        self.first: dict[Slot, int] = {}
        self.last: dict[Slot, int] = {}
        self.open: dict[int, Any] = {}
        """The calls that can still take on more work, by their position."""

    @contextmanager
    def writing(self) -> Iterator[None]:
        token = planning.set(self)
        try:
            yield
        finally:
            planning.reset(token)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.touch(len(self.calls) - 1, call.arguments)

    def touch(self, position: int, arguments: Any) -> None:
        for slot in _slots(arguments):
            self.first.setdefault(slot, position)
            self.last[slot] = position

    def hoist(self) -> None:
        """Move the latest call to the preamble, from where it parts no others."""
        self.preamble.append(self.calls.pop())
        for slot in _slots(self.preamble[-1].arguments):
            self.first[slot] = self.last[slot] = -1

    def brought(self, buffer: Buffer) -> Slot:
        """Make `buffer` the caller's."""
        assert isinstance(buffer.owner, Slot)
        self.outside[buffer.owner] = None
        return buffer.owner

    def finish(self, forward_calls: int) -> tuple["Sequence", "Sequence", int]:
        """The forward and the backward pass, and the bytes that they need."""
        calls, cut = self.preamble + self.calls, len(self.preamble) + forward_calls
        read = {*self.outside, *(slot for it in calls for slot in _slots(it.arguments, ()))}
        offsets, size = _lay_out(calls, read, self.outside)
        parts = (Sequence(it, read, offsets, self.outside) for it in (calls[:cut], calls[cut:]))
        return next(parts), next(parts), size


def _lay_out(
    calls: list[Call], read: set[Slot], outside: Collection[Slot]
) -> tuple[dict[Slot, int], int]:
    """Each slot's offset, and the size of the whole. A new slot takes the tightest gap."""
    used = [
        dict.fromkeys(it for it in _slots(call.arguments, read) if it not in outside)
        for call in calls
    ]
    last = {slot: position for position, slots in enumerate(used) for slot in slots}
    offsets: dict[Slot, int] = {}
    gaps, most, replaced = [(0, 2**62)], 0, set()

    def room(slot: Slot) -> int:
        return slot.size + -slot.size % CACHE_LINE + _STAGGER

    for position, (call, slots) in enumerate(zip(calls, used, strict=True)):
        for new, old in call.overwrites:
            unused = new in slots and new not in offsets and old not in replaced
            if unused and old in offsets and last[old] == position:
                offsets[new] = offsets[old]
                replaced.add(old)
        for slot in (it for it in slots if it not in offsets):
            fitting = (it for it in gaps if it[1] - it[0] >= room(slot))
            start, stop = min(fitting, key=lambda it: it[1] - it[0])
            gaps[gaps.index((start, stop))] = start + room(slot), stop
            offsets[slot], most = start, max(most, start + room(slot))
        for slot in (it for it in slots if last[it] == position and it not in replaced):
            start, stop = offsets[slot], offsets[slot] + room(slot)
            for gap in [it for it in gaps if it[0] == stop or it[1] == start]:
                gaps.remove(gap)
                start, stop = min(start, gap[0]), max(stop, gap[1])
            insort(gaps, (start, stop))
    return offsets, most


class Sequence:
    """Linked calls. All their arguments lie in one array, so a run fills them in at one stroke."""

    def __init__(
        self,
        calls: list[Call],
        read: set[Slot],
        offsets: dict[Slot, int],
        outside: Collection[Slot],
    ) -> None:
        leaves: list[Any] = []
        self.runs: list[tuple[str, Run, int]] = []
        for call in calls:
            start = 8 * len(leaves)
            self.runs.append((call.name, call.link(flatten(call.arguments, leaves, read)), start))
        owners = [it.owner if isinstance(it, Buffer) else None for it in leaves]
        slots: list[Any] = [it if isinstance(it, Slot) else None for it in owners]
        self._constants = [it for it in owners if not isinstance(it, Slot | None)]
        self.outside = dict.fromkeys(it for it in slots if it in outside)
        bases = {None: 0} | {slot: base for base, slot in enumerate(self.outside, 2)}
        self._bases = np.array([bases.get(it, 1) for it in slots], np.int64)
        words = [_word(it) + offsets.get(slot, 0) for it, slot in zip(leaves, slots, strict=True)]
        self._words = np.array(words, np.int64)

    def run(self, arena: Buffer, outside: dict[Slot, Buffer]) -> None:
        bases = [0, arena.address, *[outside[slot].address for slot in self.outside]]
        words = self._words + np.array(bases, np.int64)[self._bases]
        address = words.ctypes.data
        for _, run, start in self.runs:
            run(address + start)


class Arenas:
    """Memory for runs, which is used again: the system would fault in each new page."""

    def __init__(self) -> None:
        self._free: list[Buffer] = []

    def take(self, size: int) -> Buffer:
        with suppress(ValueError):  # None fits, or another thread has just taken it.
            arena = min((it for it in self._free if it.size >= size), key=lambda it: it.size)
            self._free.remove(arena)
            return arena
        self._free.clear()
        memory = mmap.mmap(-1, size + 1, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return Buffer((size,), "uint8", np.frombuffer(memory, np.uint8).ctypes.data, memory)

    def give_back(self, arena: Buffer) -> None:
        self._free.append(arena)
