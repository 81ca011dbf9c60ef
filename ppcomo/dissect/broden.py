"""A set of concepts in Broden's layout: label.csv, index.csv and images/."""

import csv
import io
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ppcomo.data.images import read_image
from ppcomo.dissect.images import WORKERS, Images
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import read_text
from ppcomo.utils.prefetch import prefetch_map

log = logging.getLogger(__name__)
CATEGORIES = ("object", "scene", "part", "material", "texture", "color")
MAX_LABEL = 2**16 - 1
MAX_MASK_SIDE = 4096
LISTED_PROBLEMS = 20
_WHOLE = re.compile(r"([0-9]{1,9})(?:[.,]00?)?")  # 1.000 could be a thousand.
_SIZE_COLUMNS = ("ih", "iw", "sh", "sw")
_CATEGORY = re.compile(r"([^()]+)(?:\( *([0-9]{1,12}) *\))?")


@dataclass(frozen=True)
class Concept:
    number: int
    name: str
    category: str
    """The primary one."""

    def __str__(self) -> str:
        return f"{self.name} ({self.category})"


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
        index = _CsvFile(folder / "index.csv", ["image", "sh", "sw"])
        broden = cls(folder, concepts, _read_index(index, concepts, categories))
        count = len(broden.entries)
        problems = prefetch_map(broden._problem_of, range(count), WORKERS)
        for n, problem in enumerate(tqdm(problems, "Checking", count, leave=False, disable=None)):
            if problem:
                index.add_problem(broden.entries[n].line, problem)
        index.raise_problems()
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

    def _problem_of(self, index: int) -> UserError | None:
        try:
            self.images.read(index)
            self.labels(index)
        except UserError as error:
            return error
        return None


class _CsvFile:
    """As spreadsheets and people save it. Problems are gathered, to be mended several at once."""

    def __init__(self, path: Path, needed: Iterable[str]) -> None:
        self.path, self._records = path, self._read(read_text(path))
        self._problems: list[str] = []
        line, cells = next(self._records, (1, []))
        self.header = header = [cell.lower() for cell in cells]
        if missing := [name for name in needed if name not in header]:
            self.add_problem(line, f"the header has no column {', '.join(missing)}")
        if twice := [name for name, count in Counter(header).items() if name and count > 1]:
            self.add_problem(line, f"the header has the column {twice[0]} twice")
        self.raise_problems()
        while not header[-1]:
            header.pop()

    def parse_rows[T](self, parse: Callable[[int, dict[str, str]], T]) -> list[T]:
        """`parse` takes a line's number and its cells by column, and may raise `UserError`."""
        parsed, width = [], len(self.header)
        for line, cells in self._records:
            try:
                if len(cells) < width or any(cells[width:]):
                    raise UserError(f"the row has {len(cells)} cells, and the header {width}")
                parsed.append(parse(line, dict(zip(self.header, cells, strict=False))))
            except UserError as error:
                self.add_problem(line, error)
        self.raise_problems()
        return parsed

    def add_problem(self, line: int, problem: object) -> None:
        self._problems.append(f"{self.path}, line {line}: {problem}")
        if len(self._problems) == LISTED_PROBLEMS:
            raise UserError("\n".join([*self._problems, "(the rest was not checked)"]))

    def raise_problems(self) -> None:
        if self._problems:
            raise UserError("\n".join(self._problems))

    def _read(self, text: str) -> Iterator[tuple[int, list[str]]]:
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                if any(cells) and cells[0] != "sep=":  # Excel's note of the delimiter.
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            self.add_problem(line, error)


def _whole_number(text: str) -> int | None:
    return int(match[1]) if (match := _WHOLE.fullmatch(text)) else None


def _items(cell: str) -> list[str]:
    return [item.strip() for item in cell.split(";") if item.strip()]


def _read_concepts(path: Path) -> tuple[list[Concept], set[str]]:
    """The concepts by number, and every category that is named."""
    concepts: dict[int, Concept] = {}
    categories = set(CATEGORIES)

    def add(_: int, row: dict[str, str]) -> None:
        if (number := _whole_number(row["number"])) == 0:
            return
        if number is None or number > MAX_LABEL:
            raise UserError(f"number should be from 1 to {MAX_LABEL}, not {row['number']!r:.80}")
        if number in concepts:
            raise UserError(f"label {number} is listed twice")
        items = list(map(_CATEGORY.fullmatch, _items((text := row["category"]).lower())))
        if not items or not all(items):
            raise UserError(f"category should be like material(36);object(3), not {text!r:.80}")
        counts = {item[1].strip(): int(item[2] or 0) for item in items if item}
        primary = max(counts, key=counts.__getitem__)
        concepts[number] = Concept(number, row["name"] or f"label {number}", primary)
        categories.update(counts)

    _CsvFile(path, ["number", "name", "category"]).parse_rows(add)
    if not concepts:
        raise UserError(f"{path} lists no labels")
    return [concepts[number] for number in sorted(concepts)], categories


def _read_index(index: _CsvFile, concepts: list[Concept], categories: set[str]) -> list[Entry]:
    path, known = index.path, {concept.number for concept in concepts}
    if not (columns := [name for name in index.header if name in categories]):
        raise UserError(f"{path}, line 1: the header names no category, such as object or color")
    if unknown := set(index.header) - {"", "image", "split", *_SIZE_COLUMNS, *columns}:
        left_out = ", ".join(sorted(unknown))
        if lacking := {concept.category for concept in concepts} - set(columns):
            raise UserError(
                f"{path}, line 1: no column has label.csv's category {min(lacking)}, and these "
                f"columns are no category: {left_out}. Rename or delete them."
            )
        log.info("%s: left out, as no category: %s", path, left_out)
    if not (entries := index.parse_rows(partial(_entry, path.parent / "images", columns, known))):
        raise UserError(f"{path} lists no images")
    return entries


def _entry(
    root: Path, columns: list[str], known: set[int], line: int, row: dict[str, str]
) -> Entry:
    def existing(kind: str, name: str) -> str:
        name = name.replace("\\", "/")
        if not os.path.isfile(root / name):  # noqa: PTH113 (Path's raises on a very long name)
            raise UserError(f"the {kind} {name!r:.200} is missing from {root}")
        return name

    sizes = {key: _whole_number(row[key]) or 0 for key in _SIZE_COLUMNS if key in row}
    for key, size in sizes.items():
        if not size:
            raise UserError(f"{key} should be a number of pixels, not {row[key]!r:.80}")
    if max(size_of_masks := (sizes["sh"], sizes["sw"])) > MAX_MASK_SIDE:
        raise UserError(f"sh and sw should be at most {MAX_MASK_SIDE}")
    whole, masks = set(), set()
    for item in (item for column in columns for item in _items(row[column])):
        if item.lower().endswith(".png"):
            masks.add(existing("mask", item))
        elif (number := _whole_number(item)) is None:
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
