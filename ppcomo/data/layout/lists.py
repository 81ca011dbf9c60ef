"""Splits and labels from the lists and tables in a folder."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from ppcomo.data.classes import folder_names, is_number, labels_as_names, nfc, number_of
from ppcomo.data.images import visible_entries
from ppcomo.data.layout.folders import FileTree, first_few, one_per_split, strip_wrappers
from ppcomo.data.layout.label_files import (
    LIST_SUFFIXES,
    ImageList,
    SplitLists,
    is_label_file,
    read_class_names,
    read_labels,
)
from ppcomo.data.source import SPLITS, Request, split_named
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import NotText

MAX_LABEL_FILES = 20
"""A folder with more text files than this has one for each image, and none of them is a list."""
_CLASS_NAMES = re.compile(r"(labels?|class(es)?)([_ -]?(list|names?|map))?\.txt", re.I)
_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xls", ".ods")


def _label_files(tree: FileTree, place: Path) -> list[Path]:
    """Of a folder, those no deeper than its splits. A training list brings its val and test."""
    if not place.is_dir():
        siblings = _siblings(place) if split_named(place.stem) == "train" else []
        others = [it for it in siblings if split_named(it.stem) in ("val", "test")]
        return [place, *(it for it in others if it.suffix == place.suffix)]
    depth = len(strip_wrappers(tree.folders)[0]) + 1
    by_folder = defaultdict(list)
    for path in map(Path, tree.others):
        if path.suffix.lower() in (*LIST_SUFFIXES, *_TABLES, *_WORKBOOKS):
            by_folder[path.parent].append(path)
    return [
        path
        for folder, paths in by_folder.items()
        if len(tree.steps(folder)) <= depth and len(paths) <= MAX_LABEL_FILES
        for path in paths
        if not re.search("submission|^sample", path.name, re.I)  # Kaggle's has made-up labels.
    ]


def _siblings(file: Path) -> list[Path]:
    return [Path(entry.path) for entry in visible_entries(file.parent)]


def from_label_files(tree: FileTree, place: Path, request: Request, notes: list[str]) -> SplitLists:
    def split_of(path: Path) -> str | None:
        return split_named(path.stem) or split_named("".join(tree.steps(path.parent)[-1:]))

    def order(path: Path) -> tuple[bool, int]:
        return bool(_CLASS_NAMES.fullmatch(path.name)), SPLITS.index(split_of(path) or "train")

    paths = _label_files(tree, place)
    if any(split_of(path) == "train" for path in paths):
        paths = list(filter(split_of, paths))
    tables: dict[str, ImageList] = {}
    heading = None
    for path in sorted(paths, key=order):
        name, suffix, rows = tree.name(path), path.suffix.lower(), None
        if tables and _CLASS_NAMES.fullmatch(path.name):
            continue
        try:
            if suffix not in _WORKBOOKS:
                is_image = partial(tree.matches, folder=path.parent)
                rows = read_labels(path, is_image, request, heading)
            elif not any(it.suffix.lower() in _TABLES for it in paths):
                raise NotText(f"{path} may hold labels: save it as CSV, or move it away")
        except NotText:
            if is_label_file(path) or suffix in _TABLES:
                raise
            notes.append(f"{name} is not read, since it is not UTF-8 text")
        if rows and split_of(path) and not any(rows.labels):
            # A list of bare paths gives only the split; the folders give the classes.
            folders = [file.rpartition("/")[0].rpartition("/")[2] for file in rows.files]
            rows.labels = folders if len(set(folders)) > 1 else []
        if rows and split_of(path) == "test" and _has_placeholders(rows, tables):
            rows.labels = []
        if rows and any(rows.labels):
            tables[name], heading = replace(rows, origin=name), heading or rows.heading
        elif rows or suffix in _TABLES:
            notes.append(f"{name} gives no image a label")
    splits: dict[str, str | None] = {it: split_of(tables[it].path) or "train" for it in tables}
    lists: SplitLists = {}
    for split, name in one_per_split(splits, tree.root).items():
        lists = _resolve(tables[name], split, tree, notes) | lists
    return {split: lists[split] for split in SPLITS if split in lists}


def _has_placeholders(rows: ImageList, others: dict[str, ImageList]) -> bool:
    """A test table's labels may all be `-1`, `unknown` or `0`, only to fill the column."""
    labels, classes = set(rows.labels), {label for it in others.values() for label in it.labels}
    return len(labels) == 1 < len(classes) and (len(rows.labels) >= 10 or not labels <= classes)


def _resolve(rows: ImageList, split: str, tree: FileTree, notes: list[str]) -> SplitLists:
    """The rows with their files found, in the splits that a column or their folders give."""
    given = rows.splits or [None] * len(rows.files)
    splits = {row: given[row] or split for row, label in enumerate(rows.labels) if label}
    files = {row: _file_of(rows, row, its_split, tree) for row, its_split in splits.items()}
    if len(files) < len(rows.files):
        notes.append(f"{rows.origin} has {len(rows.files) - len(files)} rows with no label")
    if not rows.splits and not split_named(rows.path.stem):
        homes = {it: _split_of(it, tree) for it in set(map(os.path.dirname, files.values()))}
        if all(homes.values()) and "train" in homes.values():
            splits = {row: homes[os.path.dirname(files[row])] or split for row in files}  # noqa: PTH120
    lists = {it: replace(rows, files=[], labels=[], lines=[]) for it in set(splits.values())}
    for row, its_split in splits.items():
        lists[its_split].files.append(files[row])
        lists[its_split].labels.append(rows.labels[row])
        lists[its_split].lines.append(rows.lines[row])
    return lists


def _split_of(folder: str, tree: FileTree) -> str | None:
    return next(filter(None, map(split_named, tree.steps(folder))), None)


def _file_of(rows: ImageList, index: int, split: str, tree: FileTree) -> str:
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
        choices = first_few(map(tree.name, found))
        raise UserError(f"{rows.locate(index)}: {name} could be any of {choices}; give its folder")
    return found[0]


def listed_classes(lists: SplitLists) -> dict[str, str] | None:
    """Each label's class. Numbers get names from a file of them, or from the images' folders."""
    first = next(iter(lists.values()))
    labels = {label for rows in lists.values() for label in rows.labels}
    if not all(map(is_number, labels)):
        known = set(map(nfc, set(first.labels)))
        for rows in lists.values() if "train" in lists else ():
            if strays := set(map(nfc, set(rows.labels))) - known:
                index = [nfc(it) for it in rows.labels].index(stray := min(strays))
                raise UserError(f"{rows.locate(index)}: the training data has no class {stray}")
        return labels_as_names(labels)
    numbers = {label: number_of(label) for label in labels}
    paths = {rows.path for rows in lists.values()}
    files = [f for f in _siblings(first.path) if _CLASS_NAMES.fullmatch(f.name) and f not in paths]
    namings = [read_class_names(file) for file in files]
    if any(it != namings[0] for it in namings):
        raise UserError(f"{first_few(map(str, files))} name the classes differently; keep one")
    if names := namings[0] if namings else None:
        for rows in lists.values():
            if strays := {it for it in set(rows.labels) if numbers[it] not in names}:
                raise UserError(
                    f"{rows.locate(rows.labels.index(stray := min(strays)))}: the file of class "
                    f"names has the numbers {min(names)} to {max(names)}, not {stray}."
                )
    else:
        used = sorted(set(numbers.values()))
        names = folder_names(first.files, map(numbers.__getitem__, first.labels))
        if not names or len(names) < max(len(used), 2):
            if used == list(range(len(used))):
                return None
            names = {number: str(number) for number in used}
    for rows in lists.values():
        folders = folder_names(rows.files, map(numbers.__getitem__, rows.labels)) or {}
        if set(folders.values()) <= set(names.values()):
            for number, folder in folders.items():
                if names[number] != folder:
                    raise UserError(
                        f"{rows.origin} gives the images in {folder}/ the number {number}, which "
                        f"elsewhere is the class {names[number]}. Number the classes alike."
                    )
    return {str(n): names[n] for n in sorted(names)} | {it: names[n] for it, n in numbers.items()}
