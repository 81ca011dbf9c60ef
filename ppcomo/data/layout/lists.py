"""Splits and labels from the lists and tables in a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from ppcomo.data.classes import folder_names, is_number, number_of, own_names, tidy
from ppcomo.data.images import visible_entries
from ppcomo.data.layout.label_files import (
    LIST_SUFFIXES,
    TABLE_SUFFIXES,
    Rows,
    is_label_file,
    read_class_names,
    read_labels,
)
from ppcomo.data.layout.tree import Part, Tree, one_a_split, some, unwrapped
from ppcomo.data.source import SPLITS, Request, split_named
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import NotText

MAX_LABEL_FILES = 20
"""A folder with more text files than this has one for each image, and none of them is a list."""
_CLASS_NAMES = re.compile(r"(labels?|class(es)?)([_ -]?(list|names?|map))?\.txt", re.I)
_WORKBOOKS = (".xlsx", ".xls", ".ods")


def label_files_in(tree: Tree) -> list[Path]:
    """Those that lie no deeper than the folders of the splits would."""
    depth = len(unwrapped(tree.folders)[0]) + 1
    by_folder = defaultdict(list)
    for path in map(Path, tree.others):
        if path.suffix.lower() in (*LIST_SUFFIXES, *TABLE_SUFFIXES, *_WORKBOOKS):
            by_folder[path.parent].append(path)
    return [
        path
        for folder, paths in by_folder.items()
        if len(tree.steps(folder)) <= depth and len(paths) <= MAX_LABEL_FILES
        for path in paths
        if not re.search("submission|^sample", path.name, re.I)  # Kaggle's has made-up labels.
    ]


def with_its_kin(file: Path) -> list[Path]:
    """A training list brings the validation and test lists beside it."""
    if split_named(file.stem) != "train":
        return [file]
    beside = [Path(entry.path) for entry in visible_entries(file.parent)]
    kin = [it for it in beside if it.suffix == file.suffix and split_named(it.stem) in SPLITS[1:]]
    return [file, *kin]


def from_label_files(
    tree: Tree, paths: Sequence[Path], request: Request, notes: list[str]
) -> dict[str, Part]:
    def split_of(path: Path) -> str | None:
        return split_named(path.stem) or split_named("".join(tree.steps(path.parent)[-1:]))

    if any(split_of(path) == "train" for path in paths):
        paths = list(filter(split_of, paths))
    tables: dict[str, Rows] = {}
    heading = None
    for path in sorted(
        paths, key=lambda it: (_names_classes(it), SPLITS.index(split_of(it) or "train"))
    ):
        if tables and _names_classes(path):
            continue
        try:
            rows = _read(path, tree, request, heading, paths)
        except NotText:
            if is_label_file(path) or path.suffix.lower() in TABLE_SUFFIXES:
                raise
            notes.append(f"{tree.name(path)} is not read, since it is not UTF-8 text")
            continue
        if rows and split_of(path) and not any(rows.labels):
            _label_by_folder(rows)
        if rows and split_of(path) == "test" and _has_placeholders(rows, tables.values()):
            rows.labels = []
        if rows and any(rows.labels):
            tables[tree.name(path)], heading = rows, heading or rows.heading
        elif rows or path.suffix.lower() in TABLE_SUFFIXES:
            notes.append(f"{tree.name(path)} gives no image a label")
    splits = {name: split_of(rows.path) or "train" for name, rows in tables.items()}
    parts: dict[str, Part] = {}
    for split, name in one_a_split(dict(splits), tree.root).items():
        parts = _placed(tables[name], split, tree, notes) | parts
    return {split: parts[split] for split in SPLITS if split in parts}


def _read(
    path: Path, tree: Tree, request: Request, heading: str | None, others: Sequence[Path]
) -> Rows | None:
    if path.suffix.lower() not in _WORKBOOKS:
        return read_labels(path, partial(tree.matches, folder=path.parent), request, heading)
    if any(it.suffix.lower() in TABLE_SUFFIXES for it in others):
        return None
    raise NotText(f"{path} may hold labels: save it as CSV, or move it away")


def _label_by_folder(rows: Rows) -> None:
    """A list of bare paths gives only the split; the folders give the classes."""
    folders = [file.rpartition("/")[0].rpartition("/")[2] for file in rows.files]
    if len(set(folders)) > 1:
        rows.labels = folders


def _has_placeholders(rows: Rows, tables: Iterable[Rows]) -> bool:
    """A test table's labels may all be `-1`, `unknown` or `0`, only to fill the column."""
    labels, classes = set(rows.labels), {label for it in tables for label in it.labels}
    return len(labels) == 1 < len(classes) and (len(rows.labels) >= 10 or not labels <= classes)


def _placed(rows: Rows, split: str, tree: Tree, notes: list[str]) -> dict[str, Part]:
    """The rows with their files found, in the splits that a column or their folders give."""
    splits = [it or split for it in rows.splits or [None] * len(rows.files)]
    kept = [index for index, label in enumerate(rows.labels) if label]
    files = [_file_of(rows, index, splits[index], tree) for index in kept]
    if len(kept) < len(rows.files):
        notes.append(f"{tree.name(rows.path)} has {len(rows.files) - len(kept)} rows with no label")
    splits = [splits[index] for index in kept]
    if not rows.splits and not split_named(rows.path.stem):
        homes = {folder: _split_of(folder, tree) for folder in set(map(os.path.dirname, files))}
        if all(homes.values()) and "train" in homes.values():
            splits = [homes[os.path.dirname(file)] or split for file in files]  # noqa: PTH120
    parts: dict[str, Part] = {}
    for index, file, its_split in zip(kept, files, splits, strict=True):
        if not (part := parts.get(its_split)):
            part = parts[its_split] = Part(tree.name(rows.path), rows=rows)
        part.files.append(file)
        part.labels.append(rows.labels[index])
        part.row_numbers.append(index)
    return parts


def _split_of(folder: str, tree: Tree) -> str | None:
    return next(filter(None, map(split_named, tree.steps(folder))), None)


def _file_of(rows: Rows, index: int, split: str, tree: Tree) -> str:
    """A missing file keeps its name, and is reported as any unreadable one is."""
    name, folder = rows.files[index], rows.path.parent
    found, direct = tree.matches(name, folder), os.path.normpath(os.path.join(folder, name))  # noqa: PTH118
    if found != [direct]:
        own = [it for it in found if _split_of(os.path.dirname(it), tree) in (split, None)]  # noqa: PTH120
        # Another split's file of that name is another image, if this split has a folder.
        is_named = rows.splits or split_named(rows.path.stem)
        found = own or ([] if is_named and split in tree.splits else found) or [direct]
    if len(found) > 1:
        found = [it for it in found if rows.labels[index] in tree.steps(it)[:-1]] or found
    if len(found) > 1:
        choices = some(map(tree.name, found))
        raise UserError(f"{rows.locate(index)}: {name} could be any of {choices}; give its folder")
    return found[0]


def listed_classes(parts: dict[str, Part]) -> dict[str, str] | None:
    """Each label's class. Numbers get names from a file of them, or from the images' folders."""
    first = next(iter(parts.values()))
    labels = {label for part in parts.values() for label in part.labels}
    if not all(map(is_number, labels)):
        for part in parts.values() if "train" in parts else ():
            if strays := {tidy(it) for it in set(part.labels)} - set(map(tidy, set(first.labels))):
                index = [tidy(it) for it in part.labels].index(stray := min(strays))
                raise UserError(f"{part.locate(index)}: the training data has no class {stray}")
        return own_names(labels)
    assert first.rows
    numbers = {label: number_of(label) for label in labels}
    names = _names_beside(first.rows.path, {part.rows.path for part in parts.values() if part.rows})
    if names:
        for part in parts.values():
            if strays := {it for it in set(part.labels) if numbers[it] not in names}:
                raise UserError(
                    f"{part.locate(part.labels.index(stray := min(strays)))}: the file of class "
                    f"names has the numbers {min(names)} to {max(names)}, not {stray}."
                )
    else:
        used = sorted(set(numbers.values()))
        names = folder_names(first.files, map(numbers.__getitem__, first.labels))
        if not names or len(names) < max(len(used), 2):
            if used == list(range(len(used))):
                return None
            names = {number: str(number) for number in used}
    for part in parts.values():
        folders = folder_names(part.files, map(numbers.__getitem__, part.labels)) or {}
        if set(folders.values()) <= set(names.values()):
            for number, folder in folders.items():
                if names[number] != folder:
                    raise UserError(
                        f"{part.origin} gives the images in {folder}/ the number {number}, which "
                        f"elsewhere is the class {names[number]}. Number the classes alike."
                    )
    return {str(n): names[n] for n in sorted(names)} | {it: names[n] for it, n in numbers.items()}


def _names_classes(path: Path) -> bool:
    return bool(_CLASS_NAMES.fullmatch(path.name))


def _names_beside(path: Path, lists: set[Path]) -> dict[int, str] | None:
    beside = [Path(entry.path) for entry in visible_entries(path.parent)]
    files = [it for it in beside if _names_classes(it) and it not in lists]
    namings = [read_class_names(file) for file in files]
    if any(names != namings[0] for names in namings):
        raise UserError(f"{some(map(str, files))} name the classes differently; keep one")
    return namings[0] if namings else None
