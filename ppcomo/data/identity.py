"""Which picture an image is, whatever its name, its place in a list and its file's format.

An image's identity is three 64-bit digests: of its name, of its file's bytes (0 if they weren't
read), and of its picture. Decoding is slow, so a run stores them and decodes only new files.
"""

import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.data.images import UnreadableImage, read_samples
from ppcomo.data.source import Dataset
from ppcomo.utils.prefetch import prefetch_map

log = logging.getLogger(__name__)
NAME, FILE, CONTENT = range(3)
MAX_READ_FILES, MAX_READ_BYTES = 200_000, 10 * 2**30
MAX_DECODED_FILES, MAX_DECODED_BYTES = 10_000, 2**28
SAMPLE = 2_000
NO_HASHES = np.empty(0, np.int64)
_CHUNK, _WORKERS = 64, 2
_LARGE_FILE = 2**15
"""Threads gain nothing on smaller ones."""


@dataclass(frozen=True)
class Inventory:
    """What a run knows of its data."""

    identities: np.ndarray = field(default_factory=lambda: NO_HASHES.reshape(0, 3))
    trained: np.ndarray = field(default_factory=NO_HASHES.copy)
    """Every picture that was ever trained on, those since removed included."""
    held_out: np.ndarray = field(default_factory=NO_HASHES.copy)
    """The pictures that were split off from the training images."""
    folders: list[str] | None = None
    """If the classes are a list's bare numbers, the folder that each one's images lie in."""

    def shares_most_with(self, present: np.ndarray) -> bool:
        ours, theirs = (np.unique(it[:, CONTENT]) for it in (self.identities, present))
        return 2 * int(np.isin(ours, theirs).sum()) > min(len(ours), len(theirs))

    def replaced(self, present: np.ndarray, *, mending: bool) -> int:
        """How many of these are new pictures under the name of one that is gone.

        While `mending`, a file that was never decoded may have been a damaged one.
        """
        known, before = _look_up(self.identities, NAME, present[:, NAME])
        gone = ~np.isin(before[:, CONTENT], present[:, CONTENT])
        new = ~np.isin(present[:, CONTENT], self.identities[:, CONTENT])
        excused = mending & (before[:, CONTENT] == before[:, FILE])
        return int((known & gone & new & ~excused).sum())


def content_fingerprint(dataset: Dataset) -> int:
    """Of the pictures and their labels, in any order."""
    return zlib.crc32(np.sort(dataset.hashes + dataset.labels).astype("<i8").tobytes())


def identified(
    dataset: Dataset, split: str, place: Path, past: Inventory, *, read_all: bool = False
) -> Dataset:
    """With `identities`. The names are those within `place`, so that the data can be moved."""
    if not isinstance(dataset.images, list):
        return replace(dataset, identities=_of_pixels(dataset.images, split))
    numbers: dict[str, int] = {}
    rows = [numbers.setdefault(path, len(numbers)) for path in dataset.images]
    paths, home = list(numbers), str(place if place.is_dir() else place.parent)
    names = _digests([os.fsencode(f"{split}{path.removeprefix(home)}") for path in paths])
    files, size = np.zeros(len(paths), np.int64), _mean_size(paths)
    chosen = _to_read(names, size, read_all)
    files[chosen] = _map_files(_file_digest, [paths[index] for index in chosen], size)
    known, before = _look_up(past.identities, FILE, files)
    known &= files != 0
    found = np.where(known, before[:, CONTENT], files)
    known |= np.isin(files, past.trained)  # Never decoded, removed, and now back.
    new, firsts, copies = np.unique(files[~known], return_index=True, return_inverse=True)
    if read_all or (len(new) <= MAX_DECODED_FILES and len(new) * size <= MAX_DECODED_BYTES):
        firsts = np.flatnonzero(~known)[firsts]
        decoded = _map_files(_content_digest, [paths[n] if files[n] else "" for n in firsts], size)
        found[~known] = decoded[copies]
        files[found == 0] = 0
    # An image that can't be read now, or wasn't read then, is taken to be what its name says.
    named, before = _look_up(past.identities, NAME, names)
    unsure = named & ((files == 0) | (before[:, FILE] == 0))
    found = np.where(unsure, before[:, CONTENT], np.where(files == 0, names, found))
    files = np.where(named & (files == 0), before[:, FILE], files)
    return replace(dataset, identities=np.column_stack([names, files, found])[rows])


def _of_pixels(images: np.ndarray, split: str) -> np.ndarray:
    """Images in memory have no names, unless they are too many to read: then their places."""
    names = _digests([split.encode()]) + np.arange(len(images))
    chosen = _to_read(names, images[0].nbytes, read_all=False)
    names[chosen] = _digests([np.ascontiguousarray(images[index]).data for index in chosen])
    return np.column_stack([names] * 3)


def _mean_size(paths: list[str]) -> float:
    """In bytes, from a sample of the files."""
    sizes = []
    for path in paths[:: len(paths) // SAMPLE + 1]:
        with suppress(OSError, ValueError):
            sizes.append(Path(path).stat().st_size)
    return sum(sizes) / max(len(sizes), 1)


def _to_read(names: np.ndarray, size: float, read_all: bool) -> np.ndarray:
    if read_all or (len(names) <= MAX_READ_FILES and len(names) * size <= MAX_READ_BYTES):
        return np.arange(len(names))
    chosen = np.sort(np.argsort(names)[: min(SAMPLE, int(MAX_DECODED_BYTES / (size + 1)) + 1)])
    log.info(
        "%s images are too much to read at each start: a sample of %s is read, and the rest go "
        "by their names. `ppcomo check` reads all.",
        *(f"{len(names):,}", f"{len(chosen):,}"),
    )
    return chosen


def _map_files(digest: Callable[[str], bytes], paths: list[str], size: float) -> np.ndarray:
    def chunk(start: int) -> list[bytes]:
        return list(map(digest, paths[start : start + _CHUNK]))

    chunks = prefetch_map(chunk, range(0, len(paths), _CHUNK), _WORKERS * (size > _LARGE_FILE))
    return np.frombuffer(b"".join(chain.from_iterable(chunks)), "<i8")


def _digest(data: Any) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).digest()[:8]


def _digests(items: Sequence[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(map(_digest, items)), "<i8")


def _file_digest(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
            return _digest(file.read())
    except (OSError, ValueError):
        return bytes(8)


def _content_digest(path: str) -> bytes:
    try:
        samples = read_samples(path, draft=256)
    except UnreadableImage:
        return bytes(8)
    return _digest(str(samples.shape).encode() + _digest(np.ascontiguousarray(samples).data))


def _look_up(table: np.ndarray, column: int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each key is in that column of `table`, and if so its row."""
    if not len(table):
        return np.zeros(len(keys), bool), np.zeros((len(keys), 3), np.int64)
    table = table[np.argsort(table[:, column])]
    rows = table[np.minimum(np.searchsorted(table[:, column], keys), len(table) - 1)]
    return rows[:, column] == keys, rows
