"""A set of concepts in Broden's layout: label.csv, index.csv and images/."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ppcomo.data.images import read_image
from ppcomo.dissect.feeding import WORKERS, Images
from ppcomo.dissect.sheets import Problems, Sheet, whole_number
from ppcomo.utils.errors import UserError
from ppcomo.utils.prefetch import prefetch_map

log = logging.getLogger(__name__)
CATEGORIES = ("object", "scene", "part", "material", "texture", "color")
MAX_LABEL = 2**16 - 1
MAX_MASK_SIDE = 4096
_SIZE_COLUMNS = ("ih", "iw", "sh", "sw")
_CATEGORY = re.compile(r"([^()]+)(?:\( *([0-9]{1,12}) *\))?")


@dataclass(frozen=True)
class Concept:
    number: int
    name: str
    category: str
    """The primary one."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A row of index.csv."""

    line: int
    image: str
    size: tuple[int, int]
    """The height and the width of its masks."""
    whole: tuple[int, ...]
    masks: tuple[str, ...]


@dataclass(frozen=True)
class Labels:
    """An image's concepts, each as its place in `Broden.concepts`; one past the last is none."""

    size: tuple[int, int]
    whole: np.ndarray
    """Those that cover all of it."""
    pixels: np.ndarray
    """Masks x pixels. A pixel has no concept twice, and none of `whole`."""


@dataclass(frozen=True)
class Broden:
    folder: Path
    concepts: list[Concept]
    entries: list[Entry]

    @classmethod
    def read(cls, folder: Path) -> "Broden":
        """Refuses, with its line, any row or file that would stop a dissection later."""
        folder = folder.expanduser().resolve()
        if not (folder / "index.csv").is_file():
            raise UserError(
                f"{folder} is not a concept set: it should hold index.csv, label.csv and images/"
            )
        concepts, categories = _read_concepts(folder / "label.csv")
        broden = cls(folder, concepts, list(_read_index(folder, concepts, categories)))
        if not broden.entries:
            raise UserError(f"{folder / 'index.csv'} lists no images")
        broden._read_every_file()
        return broden

    @cached_property
    def categories(self) -> list[str]:
        """Broden's six, then any of the set's own."""
        return list(dict.fromkeys([*CATEGORIES, *(concept.category for concept in self.concepts)]))

    @cached_property
    def images(self) -> Images:
        return Images(
            self.folder.name,
            len(self.entries),
            lambda index: read_image(self.folder / "images" / self.entries[index].image),
            lambda index: self.entries[index].image,
        )

    def labels(self, index: int) -> Labels:
        entry, none = self.entries[index], len(self.concepts)
        whole = self._places[list(entry.whole)]
        pixels = np.empty((len(entry.masks), entry.size[0] * entry.size[1]), self._places.dtype)
        for row, name in enumerate(entry.masks):
            numbers = _read_mask(self.folder / "images" / name, entry.size)
            pixels[row] = places = self._places.take(numbers)
            if places.min() < 0:
                raise UserError(f"{name} holds label {numbers[places.argmin()]}, not in label.csv")
            for earlier in (*whole, *pixels[:row]):
                pixels[row][places == earlier] = none
        return Labels(entry.size, whole, pixels)

    @cached_property
    def _places(self) -> np.ndarray:
        """Label number -> place in `concepts`, or -1."""
        places = np.full(MAX_LABEL + 1, -1, np.int32)
        places[[*(concept.number for concept in self.concepts), 0]] = range(len(self.concepts) + 1)
        return places

    def _read_every_file(self) -> None:
        def problem_of(index: int) -> UserError | None:
            try:
                self.images.read(index)
                self.labels(index)
            except UserError as error:
                return error
            return None

        problems, count = Problems(self.folder / "index.csv"), len(self.entries)
        found = prefetch_map(problem_of, range(count), WORKERS)
        for index, problem in enumerate(tqdm(found, "Checking", count, leave=False, disable=None)):
            if problem:
                problems.add(self.entries[index].line, problem)
        problems.refuse_if_any()


def _items(cell: str) -> list[str]:
    return [item.strip() for item in cell.split(";") if item.strip()]


def _read_concepts(path: Path) -> tuple[list[Concept], set[str]]:
    """The concepts by number, and every category that is named."""
    sheet = Sheet.read(path, ["number", "name", "category"])
    concepts: dict[int, Concept] = {}
    categories = set(CATEGORIES)
    for line, row in sheet.rows():
        if (number := whole_number(row["number"])) == 0:
            continue
        items = [_CATEGORY.fullmatch(item) for item in _items(row["category"].lower())]
        counts = {item[1].strip(): int(item[2] or 0) for item in items if item}
        if number is None or number > MAX_LABEL:
            problem = f"number should be from 1 to {MAX_LABEL}, not {row['number']!r:.80}"
        elif number in concepts:
            problem = f"label {number} is listed twice"
        elif not items or not all(items):
            problem = f"category should be like material(36);object(3), not {row['category']!r:.80}"
        else:
            primary = max(counts, key=counts.__getitem__)
            concepts[number] = Concept(number, row["name"] or f"label {number}", primary)
            categories.update(counts)
            continue
        sheet.problems.add(line, problem)
    if not concepts:
        raise UserError(f"{path} lists no labels")
    return [concepts[number] for number in sorted(concepts)], categories


def _read_index(folder: Path, concepts: list[Concept], categories: set[str]) -> Iterator[Entry]:
    path, known = folder / "index.csv", {concept.number for concept in concepts}
    sheet = Sheet.read(path, ["image", "sh", "sw"])
    if not (columns := [name for name in sheet.header if name in categories]):
        raise UserError(f"{path}, line 1: the header names no category, such as object or color")
    if unknown := set(sheet.header) - {"", "image", "split", *_SIZE_COLUMNS, *columns}:
        left_out = ", ".join(sorted(unknown))
        if lacking := {concept.category for concept in concepts} - set(columns):
            raise UserError(
                f"{path}, line 1: no column has label.csv's category {min(lacking)}, and these "
                f"columns are no category: {left_out}. Rename or delete them."
            )
        log.info("%s: left out, as no category: %s", path, left_out)
    for line, row in sheet.rows():
        try:
            items = [item for column in columns for item in _items(row[column])]
            yield _entry(line, row, items, folder / "images", known)
        except UserError as error:
            sheet.problems.add(line, error)


def _entry(line: int, row: dict[str, str], items: list[str], root: Path, known: set[int]) -> Entry:
    def existing(kind: str, name: str) -> str:
        name = name.replace("\\", "/")
        if not os.path.isfile(root / name):  # noqa: PTH113 (Path's raises on a very long name)
            raise UserError(f"the {kind} {name!r:.200} is missing from {root}")
        return name

    sizes = {key: whole_number(row[key]) or 0 for key in _SIZE_COLUMNS if key in row}
    for key, size in sizes.items():
        if not size:
            raise UserError(f"{key} should be a number of pixels, not {row[key]!r:.80}")
    if max(size_of_masks := (sizes["sh"], sizes["sw"])) > MAX_MASK_SIDE:
        raise UserError(f"sh and sw should be at most {MAX_MASK_SIDE}")
    whole, masks = set(), set()
    for item in items:
        if item.lower().endswith(".png"):
            masks.add(existing("mask", item))
        elif (number := whole_number(item)) is None:
            raise UserError(f"{item!r:.200} is neither a label's number nor a PNG file")
        elif number in known:
            whole.add(number)
        elif number:
            raise UserError(f"label {number} is not in label.csv")
    image = existing("image", row["image"])
    return Entry(line, image, size_of_masks, tuple(sorted(whole)), tuple(sorted(masks)))


def _read_mask(path: Path, size: tuple[int, int]) -> np.ndarray:
    """Each pixel's label number: red + 256 x green, or the level of a grey mask."""
    try:
        with Image.open(path, formats=["PNG"]) as mask:
            if (mask.height, mask.width) != size:
                raise ValueError(f"it is {mask.height} x {mask.width}, not {size[0]} x {size[1]}")
            if mask.mode.startswith(("L", "I", "1")):
                return np.atleast_3d(np.asarray(mask, np.uint16))[..., 0].ravel()
            return np.frombuffer(mask.convert("RGBA").tobytes(), "<u2")[::2]
    except Exception as error:  # A damaged file can make the decoder raise anything.
        raise UserError(f"cannot use the mask {path}: {error}") from None
