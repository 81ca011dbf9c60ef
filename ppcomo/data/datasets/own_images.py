"""The user's own images: in whatever layout they have, or in PaddleClas's list files."""

import os
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from ppcomo.data.classes import is_number, labels_as_names
from ppcomo.data.layout.folders import LAYOUT_HINT, FileTree, from_folders
from ppcomo.data.layout.label_files import SplitLists, read_list
from ppcomo.data.layout.lists import from_label_files, listed_classes
from ppcomo.data.source import SOURCES, SPLIT_WORDS, Layout, Request, Source, split_named
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Location


@SOURCES.register
class ImageFolder(Source):
    """The folder, list or table in `Global.data_dir`; or this section's own, in `image_root`."""

    image_root: Location | None = None

    standard_split = False

    def place(self, data_dir: Path) -> Path:
        return self.image_root or data_dir

    def find(self, request: Request) -> Layout:
        """Images without a split are given as `train`, unless a section names them as its own."""
        if not (place := self.place(request.data_dir)).exists():
            raise UserError(f"{place} does not exist. {LAYOUT_HINT}")
        tree = FileTree(place if place.is_dir() else place.parent)
        notes: list[str] = []
        if place.is_dir():
            lists = _folders_or_lists(tree, request, notes, one_split=bool(self.image_root))
            notes += tree.left_out(lists.values())
        elif not (lists := from_label_files(tree, place, request, notes)):
            raise UserError(f"{place} gives no image a label. {LAYOUT_HINT}")
        listed = {split: it for split, it in lists.items() if it.lines}
        names = listed_classes(listed) if listed else None
        if self.image_root and len(lists) == 1:
            [only] = lists.values()
            lists = {_split_of_section(request, place): replace(only, origin=place.name)}
        readers = {
            split: partial(it.dataset, names if it.lines else labels_as_names(it.labels))
            for split, it in lists.items()
        }
        return Layout(readers, notes)


@SOURCES.register
class ImageNetDataset(Source):
    """A line `path label` for each image. Paths start in `image_root`, or the list's folder."""

    cls_label_path: Location
    image_root: Location | None = None
    delimiter: str = " "
    relabel: Literal[False] = False

    standard_split = False

    def place(self, data_dir: Path) -> Path:
        return self.image_root or self.cls_label_path.parent

    def find(self, request: Request) -> Layout:
        if not (root := self.place(request.data_dir)).is_dir():
            raise UserError(f"image_root {root} is not a folder")
        rows, home = read_list(self.cls_label_path, self.delimiter), str(root)
        rows.files = [os.path.join(home, it) for it in rows.files]  # noqa: PTH118 (ten times faster)
        names = None if all(map(is_number, set(rows.labels))) else labels_as_names(rows.labels)
        return Layout({_split_of_section(request, rows.path): partial(rows.dataset, names)})


def _split_of_section(request: Request, place: Path) -> str:
    """The split of images that a section names outright: its own, unless they are called test."""
    in_test = SPLIT_WORDS["test"].fullmatch(place.parent.name.lower()) and "test"
    is_test = (split_named(place.stem) or in_test) == "test"
    return "train" if request.train else "test" if is_test else "val"


def _folders_or_lists(
    tree: FileTree, request: Request, notes: list[str], one_split: bool
) -> SplitLists:
    """Class folders in split folders say most; then label files; then class folders alone."""
    if not tree.folders:
        raise UserError(f"{tree.root} holds no images. {LAYOUT_HINT}")
    folder_notes: list[str] = []
    try:
        folders, problem = from_folders(tree, folder_notes, one_split=one_split), None
    except UserError as error:
        folders, problem = {}, error
    has_classes = any(len(set(rows.labels)) > 1 for rows in list(folders.values())[:1])
    complete = has_classes and len(folders) > 1
    try:
        listed = from_label_files(tree, tree.root, request, [] if complete else notes)
    except UserError:
        if not complete:
            raise
        listed = {}
    # A table of something else may lie beside class folders, and must not take their place.
    doubtful = not all(it.is_explicit for it in listed.values())
    if has_classes and doubtful:
        listed_files, filed = (sum(len(it.files) for it in x.values()) for x in (listed, folders))
        listed = {} if 2 * listed_files < filed else listed
    if has_classes and (complete or doubtful or "train" not in listed):
        _refuse_disagreement(folders, listed, tree)
    if not complete and ("train" in listed or (listed and not folders)):
        return listed
    if problem:
        raise problem
    notes += folder_notes if complete or not listed else []
    return folders if complete else folders | listed


def _refuse_disagreement(folders: SplitLists, listed: SplitLists, tree: FileTree) -> None:
    """A list may be a little out of date; one with other classes is a rival."""
    homes = {f: y for it in folders.values() for f, y in zip(it.files, it.labels, strict=True)}
    for rows in listed.values():
        pairs = Counter(zip(map(homes.get, rows.files), rows.labels, strict=True))
        usual = {home: count for (home, _), count in reversed(pairs.most_common())}
        known = sum(count for (home, _), count in pairs.items() if home)
        if sum(count for home, count in usual.items() if home) < 0.9 * known:
            raise UserError(
                f"{tree.root}: {rows.origin} and the class folders give the images different "
                "labels. Point Global.data_dir at that file to use it, or move it away."
            )
