"""Files that give images their labels: lists, tables, and files of class names."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from ppcomo.data.classes import casefold, is_number, nfc, number_of
from ppcomo.data.images import SUFFIXES, has_image_suffix
from ppcomo.data.source import Dataset, Request, split_named
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines, read_text

LIST_SUFFIXES = (".txt", ".list", ".lst")
SNIFFED_ROWS = 200
"""The rows from which a table's form is worked out."""
_IMAGE_END = re.compile(rf"""({"|".join(map(re.escape, SUFFIXES))})["']?(?=[\s,;|])""", re.I)
_SEVERAL_NUMBERS = re.compile(r"[-\d.]+([\s,;|]+[-\d.]+)+")
_TOTAL = re.compile(r"((grand )?totals?|sum|合计|总计):?", re.I)
_NO_LABEL = {"na", "n/a", "nan", "null", "none", "?", "-"}
_LABEL_HEADING = re.compile(r"(label|class|category|target)(e?s)?[ _-]?(name|id)?|标签|类别", re.I)


@dataclass
class ImageList:
    """Images, and their labels as they were typed: empty where there is none."""

    path: Path
    """The label file, or the folder of class folders."""
    files: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    """Empty for class folders."""
    origin: str = ""
    """For the log."""
    splits: list[str | None] | None = None
    """Each row's split, if a column gives it."""
    heading: str | None = None
    """Of the labels' column."""
    is_explicit: bool = True
    """Whether its name or its heading says that it holds labels."""

    def locate(self, index: int) -> str:
        return f"{self.path}, line {self.lines[index]}" if self.lines else self.files[index]

    def dataset(self, names: Mapping[str, str] | None) -> Dataset:
        """`names` gives each label's class, in their order. Without it, labels are bare numbers."""
        classes = {name: n for n, name in enumerate(dict.fromkeys((names or {}).values()))}
        if names:
            numbers = {label: classes[name] for label, name in names.items()}
        else:
            numbers = {label: number_of(label) for label in set(self.labels)}
        labels = np.array([numbers[it] for it in self.labels], np.int64)
        return Dataset(self.files, labels, list(classes) or None, self.locate, self.origin)


SplitLists = dict[str, ImageList]
"""By the names in `SPLITS`."""


def as_path(text: str) -> str:
    """The text's bytes name the file, whatever the locale makes of them."""
    return os.fsdecode(text.replace("\\", "/").encode())


def read_list(path: Path, delimiter: str = " ") -> ImageList:
    """PaddleClas's lists: a line `path label` for each image."""
    rows, separator = ImageList(path, origin=path.name), delimiter.strip(" ") or None
    for number, line in numbered_lines(path):
        if not (line := line.strip(delimiter)):
            continue
        fields = line.rsplit(separator, 1)
        if not separator and (len(fields) < 2 or not fields[0].endswith(SUFFIXES)):
            # A name may have spaces, as a path may, so the suffix tells where the path ends.
            ends = [it.end() for it in _IMAGE_END.finditer(line) if line[it.end()].isspace()]
            fields = [line[: ends[-1]], line[ends[-1] :]] if ends else fields
        if len(fields) < 2 or _SEVERAL_NUMBERS.fullmatch(label := _unquote(fields[1])):
            raise UserError(
                f"{path}, line {number}: expected a path and one class, separated by the "
                f"`delimiter` {delimiter!r}, but found {line[:200]!r}"
            )
        rows.files.append(as_path(_unquote(fields[0])))
        rows.labels.append(label)
        rows.lines.append(number)
    _refuse_typos(rows)
    return rows


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "\"'" else text


def _refuse_typos(rows: ImageList) -> None:
    """Labels that would become classes which nobody meant."""
    words = {it: n for it, n in Counter(rows.labels).most_common() if it and not is_number(it)}
    is_stray = len(words) == sum(words.values()) <= len(rows.labels) / 2
    usual: dict[str, str] = {}
    for word in words:
        first = usual.setdefault(casefold(word).rstrip("."), word)
        if nfc(first) != nfc(word) and len(word) > 1:  # `a` and `A` are two letters.
            typo = f"is {word!r} the class {first!r}? Spell them alike, or more differently"
        elif len(pieces := re.split(r"[ ,;|]+", word)) > 1 and all(it in words for it in pieces):
            typo = f"{word!r} seems to be several classes, but an image has one"
        elif len(words) > 20 and re.fullmatch(r"-?\d*\.\d+", word):
            typo = f"{word} seems to be a measurement, not a class"
        elif is_stray and len(words) < len(set(rows.labels)) - ("" in rows.labels):
            typo = f"expected a class number, but found {word[:200]!r}"
        else:
            continue
        raise UserError(f"{rows.locate(rows.labels.index(word))}: {typo}")


def read_labels(
    path: Path, is_image: Callable[[str], object], request: Request, heading: str | None = None
) -> ImageList | None:
    """A list or a table, or None if it names no images. `heading` is another table's choice."""
    text = read_text(path)
    start = "".join(islice(io.StringIO(text), SNIFFED_ROWS))
    if path.suffix.lower() in LIST_SUFFIXES:
        lines = [line.strip() for line in start.splitlines()]
        spaced = [
            line[: end.end()] if (end := _IMAGE_END.search(line)) else line.rsplit(None, 1)[0]
            for line in lines
            if len(line.split()) > 1 and not re.search(r"[,;|]\s*\S+$|\t.*\t", line)
        ]
        if spaced and is_image(as_path(_unquote(spaced[0]))):
            return read_list(path)
    try:
        for delimiter in sorted(",;\t| ", key=lambda it: (it == " ", -start.count(it))):
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            cells = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
            filled = ((line, row) for line, row in cells if any(row))
            head = list(islice(filled, SNIFFED_ROWS))
            if any(is_image(as_path(cell)) for _, row in head for cell in row if cell):
                return _Table(path, [*head, *filled], is_image).image_list(request, heading)
    except csv.Error as error:
        raise UserError(f"{path} is not a table: {error}") from None
    return None


class _Table:
    """The header is the fullest row above the first image. Titles and a total are ignored."""

    def __init__(
        self, path: Path, rows: list[tuple[int, list[str]]], is_image: Callable[[str], object]
    ) -> None:
        self.path, self.is_image = path, is_image
        first = next(n for n, (_, row) in enumerate(rows) if any(map(self.is_file_name, row)))
        # pandas leaves its first column unnamed.
        fullest = max(range(first), key=lambda n: sum(map(bool, rows[n][1][1:])), default=0)
        self.has_header = first > 0 and any(rows[fullest][1][1:])
        header = rows[fullest][1] if self.has_header else []
        _, last = rows[-1]
        is_total = _TOTAL.fullmatch(last[0]) and not any(map(has_image_suffix, last))
        if is_total and len(rows) > first + 1:
            rows = rows[:-1]
        self.lines, body = zip(*rows[fullest + 1 if header else first :], strict=True)
        width = max(len(header), len(body[0]))
        for line, row in zip(self.lines, body, strict=True):
            if any(row[width:]) or (header and any(row[len(header) :])):
                raise UserError(
                    f"{path}, line {line}: more cells than columns. Put a cell that holds the "
                    "separator in double quotes."
                )
        self.columns = [[row[n] if n < len(row) else "" for row in body] for n in range(width)]
        self.names = [name or f"column {n + 1}" for n, name in enumerate(header + [""] * width)]
        self.all_names = ", ".join(self.names[:width])[:1000]

    def is_file_name(self, cell: str) -> bool:
        return has_image_suffix(cell) or bool(cell and self.is_image(as_path(cell)))

    def image_list(self, request: Request, heading: str | None) -> ImageList | None:
        everything = [n for n, column in enumerate(self.columns) if any(column)]
        if self.has_header and self.names[0] == "column 1" and is_number(self.columns[0][0]):
            everything = everything[len(everything) > 2 :]  # pandas's numbers of the rows
        files = self.named_column(request.image_column) or self.image_columns(everything)
        if not files:
            return None
        image = self.only_one(files, "image_column", "names the images")
        others = [n for n in everything if n != image]
        split, splits = self.split_column(others)
        others = [n for n in others if n != split]
        labels = self.named_column(heading or request.label_column, needed=not heading)
        names = self.columns[image]
        rows = ImageList(self.path, list(map(as_path, names)), [""] * len(names), list(self.lines))
        rows.splits = splits
        if not labels and (marked := self.one_hot(others)):
            rows.labels = marked
        elif labels := labels or self.label_columns(others, only_usual=bool(heading)):
            label = self.only_one(labels, "label_column", "holds the labels")
            rows.labels = _clean_labels(self.columns[label])
            rows.heading = self.names[label] if self.has_header else None
            says_so = request.label_column or _LABEL_HEADING.fullmatch(self.names[label])
            rows.is_explicit = bool(says_so) or is_label_file(self.path)
        if "" in names:
            raise UserError(f"{rows.locate(names.index(''))}: no image in {self.names[image]}")
        _refuse_typos(rows)
        return rows

    def named_column(self, name: str | None, needed: bool = True) -> list[int]:
        wanted = (name or "").casefold(), f"column {name}"
        found = [n for n in range(len(self.columns)) if self.names[n].casefold() in wanted]
        if name and needed and not found:
            raise UserError(f"{self.path} has no column {name}, only: {self.all_names}")
        return found[:1]

    def image_columns(self, among: Sequence[int]) -> list[int]:
        """Numbers may match the names of images by chance, so file names go before them."""

        def rank(n: int) -> tuple[bool, bool, bool]:
            cells = self.columns[n][:SNIFFED_ROWS]
            found = {cell for cell in cells if cell and self.is_image(as_path(cell))}
            whole = any(map(has_image_suffix, found))
            return whole or 2 * len(found) > len(cells), whole, any("/" in it for it in found)

        ranks = {n: rank(n) for n in among}
        return [n for n in among if ranks[n][0] and ranks[n] == max(ranks.values())]

    def split_column(self, among: list[int]) -> tuple[int | None, list[str | None] | None]:
        """The column that gives the rows' splits, and those."""
        for n in among:
            names = {it: split_named(it) for it in set(self.columns[n]) - {""}}
            if self.names[n].casefold() == "is_valid":  # fastai's
                names = {it: "val" if it.casefold() in ("1", "true") else "train" for it in names}
            if all(names.values()) or len(set(names.values()) - {None}) > 1:
                if strays := sorted(it for it, split in names.items() if not split):
                    raise UserError(
                        f"{self.path}: the column {self.names[n]} gives splits, but {strays[0]!r} "
                        "is not train, val or test. Rename it, or remove those rows."
                    )
                return n, [names.get(it) for it in self.columns[n]]
        return None, None

    def one_hot(self, among: list[int]) -> list[str] | None:
        """The labels, if there is a column for each class."""
        marks = list(zip(*(self.columns[n] for n in among), strict=True))
        one = ["0"] * (len(among) - 1) + ["1"]
        if self.has_header and len(among) > 1 and all(sorted(row) == one for row in marks):
            return [self.names[among[row.index("1")]] for row in marks]
        return None

    def label_columns(self, among: list[int], only_usual: bool) -> list[int]:
        """`only_usual` is for a test table, which has the other columns but may lack the labels."""
        counts = {n: len(set(self.columns[n])) for n in among}
        usual = [n for n in among if _LABEL_HEADING.fullmatch(self.names[n])]
        usual = [n for n in usual if not 20 < counts[n] == len(self.lines)]
        varied = [n for n in among if 1 < counts[n] < len(self.lines)] or among
        found = usual or ([] if only_usual and self.has_header else varied)
        # A class's number and its name say the same, and the name says it better.
        together = set(zip(*(self.columns[n] for n in found), strict=True))
        if found and all(counts[n] == len(together) for n in found):
            return [min(found, key=lambda n: is_number(self.columns[n][0]))]
        return found

    def only_one(self, found: list[int], setting: str, meaning: str) -> int:
        if len(found) > 1:
            raise UserError(
                f"{self.path}: can't tell which column {meaning}. It has: {self.all_names}. "
                f"Say which, as in -o 'Global.{setting}={self.names[found[0]]}'."
            )
        return found[0]


def _clean_labels(labels: list[str]) -> list[str]:
    """With plain spaces. Among numbers, the likes of `NA` mean no label."""
    blanks = {it for it in set(labels) if it.casefold() in _NO_LABEL}
    rest = set(labels) - blanks - {""}
    blanks = blanks if all(map(is_number, rest)) and len(rest) > 1 else set()
    return ["" if it in blanks else " ".join(it.split()) for it in labels]


def is_label_file(path: Path) -> bool:
    return bool(split_named(path.stem) or re.search("label|class|anno|标签", path.stem, re.I))


def read_class_names(path: Path) -> dict[int, str]:
    """A line `number name` for each class, or `name number`, or the names alone in order."""
    lines = list(numbered_lines(path))
    for form in (r"(?P<n>\d{1,9})[\s,:]+(?P<name>.+)", r"(?P<name>.+?)[\s,:]+(?P<n>\d{1,9})"):
        found = [match for _, line in lines if (match := re.fullmatch(form, line))]
        names = {int(it["n"]): it["name"] for it in found}
        if len(set(names.values())) == len(lines) and min(names, default=0) < 2:
            break
    else:
        names = dict(enumerate(line for _, line in lines))
    if len(set(names.values())) < len(lines):
        raise UserError(f"{path} gives one name to two classes")
    return {number: nfc(_unquote(name)) for number, name in names.items()}
