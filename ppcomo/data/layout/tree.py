"""The files under the user's folder, and what the ways of reading them share."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath

from ppcomo.data.classes import folded, tidy
from ppcomo.data.images import find_images
from ppcomo.data.layout.label_files import LIST_SUFFIXES, Rows
from ppcomo.data.source import SPLITS, split_named
from ppcomo.utils.errors import UserError

Folders = dict[tuple[str, ...], list[str]]
"""The images that lie directly in each folder, by the names on the way to it."""
HOW = (
    "Point Global.data_dir at a folder that has a folder for each class, or at one that has "
    "train/ and val/ or test/, or at a list or table of images and labels."
)


@dataclass
class Part:
    """One split, with its labels as they were written."""

    origin: str
    files: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    rows: Rows | None = None
    row_numbers: list[int] = field(default_factory=list)

    def locate(self, index: int) -> str:
        return self.rows.locate(self.row_numbers[index]) if self.rows else self.files[index]


class Tree:
    """The files under a folder, which is walked only if that is needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.others: list[str] = []

    @cached_property
    def folders(self) -> Folders:
        grouped = defaultdict(list)
        for path in find_images(self.root, self.others.append):
            grouped[path.rpartition(os.sep)[0]].append(path)
        return {self.steps(folder): paths for folder, paths in grouped.items()}

    def steps(self, path: Path | str) -> tuple[str, ...]:
        return PurePath(os.path.relpath(path, self.root)).parts

    def name(self, path: Path | str) -> str:
        return "/".join(self.steps(path))

    @cached_property
    def splits(self) -> set[str | None]:
        """Those that folders are named after."""
        return {split_named(name) for steps in self.folders for name in steps}

    @cached_property
    def _paths(self) -> set[str]:
        return {path for paths in self.folders.values() for path in paths}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Tables leave out folders, suffixes and leading zeros, and mind no letter case."""
        index = defaultdict(list)
        for path in self._paths:
            name = folded(path.rpartition(os.sep)[2])
            stem = name.rpartition(".")[0] or name
            for key in {name, stem, stem.lstrip("0") if stem.isdecimal() else stem} - {""}:
                index[key].append(path)
        return index

    def matches(self, name: str, folder: Path) -> list[str]:
        """The files that a label file in `folder` may mean by `name`."""
        path = os.path.normpath(os.path.join(folder, name))  # noqa: PTH118 (ten times faster)
        if ("folders" in vars(self) and path in self._paths) or (
            not name.lower().endswith(LIST_SUFFIXES) and os.path.isfile(path)  # noqa: PTH113
        ):
            return [path]
        *above, last = [step for step in folded(name).split("/") if step not in (".", "..")] or [""]
        found = []
        for path in self._by_name.get(last, ()):
            steps = folded(path[len(str(self.root)) :].replace(os.sep, "/")).split("/")[1:-1]
            if all(a == b for a, b in zip(reversed(above), reversed(steps), strict=False)):
                found.append((min(len(above), len(steps)), path))
        return sorted(path for agreed, path in found if agreed == max(found)[0])

    def left_out(self, parts: Iterable[Part]) -> list[str]:
        used = {path for part in parts for path in part.files}
        notes, homes = [], {path.rpartition(os.sep)[0] for path in used}
        unused: Counter[str] = Counter()
        for steps, paths in self.folders.items():
            unused["/".join(steps) or "."] += sum(path not in used for path in paths)
        if unused := +unused:
            places = some(f"{name}/ ({count})" for name, count in unused.most_common())
            notes.append(
                f"left out {unused.total():,} images that have no label or no split: {places}"
            )
        if others := [path for path in self.others if path.rpartition(os.sep)[0] in homes]:
            kinds = some(dict.fromkeys(PurePath(path).suffix or "no suffix" for path in others))
            notes.append(f"left out {len(others):,} files that aren't readable images ({kinds})")
        return notes


def some(words: Iterable[str]) -> str:
    words = list(words)
    return ", ".join(words[:5]) + (f" and {len(words) - 5:,} more" if words[5:] else "")


def unwrapped(folders: Folders, classes: Iterable[str] = ()) -> tuple[list[str], Folders]:
    """Without the lone folders that an archive leaves around its content, and their names."""
    wrappers, folders = [], {steps: paths for steps, paths in folders.items() if steps}
    while len(tops := {steps[0] for steps in folders}) == 1:
        inner = {steps[1:]: paths for steps, paths in folders.items() if steps[1:]}
        loose = len(folders.get((name := tops.pop(),), ()))
        if tidy(name) in classes or loose >= sum(map(len, inner.values())):
            break
        wrappers.append(name)
        folders = inner
    return wrappers, folders


def one_a_split(splits: dict[str, str | None], home: Path) -> dict[str, str]:
    """For each split in order, the one name that stands for it: `train` before `train_old`."""
    chosen = {}
    for split in SPLITS:
        names = [name for name in splits if splits[name] == split]
        names = [name for name in names if PurePath(name).stem.lower() == split] or names
        names = [name for name in names if "trainval" not in name.lower()] or names
        if len(names) > 1:
            raise UserError(
                f"{home}: {some(names)} could each be the {split} split. Move all but one away, "
                "or point Global.data_dir at the one list or table that you mean."
            )
        if names:
            chosen[split] = names[0]
    return chosen
