"""The files under the user's folder, and the splits and labels that its folders' names give."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePath

from ppcomo.data.classes import casefold, nfc
from ppcomo.data.images import find_images, visible_entries
from ppcomo.data.layout.label_files import LIST_SUFFIXES, ImageList, SplitLists
from ppcomo.data.source import SPLITS, split_named
from ppcomo.utils.errors import UserError

Folders = dict[tuple[str, ...], list[str]]
"""The images that lie directly in each folder, by the names on the way to it."""
LAYOUT_HINT = (
    "Point Global.data_dir at a folder that has a folder for each class, or at one that has "
    "train/ and val/ or test/, or at a list or table of images and labels."
)


class FileTree:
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
            name = casefold(path.rpartition(os.sep)[2])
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
        *above, last = [it for it in casefold(name).split("/") if it not in (".", "..")] or [""]
        found = []
        for path in self._by_name.get(last, ()):
            steps = casefold(path[len(str(self.root)) :].replace(os.sep, "/")).split("/")[1:-1]
            if all(a == b for a, b in zip(reversed(above), reversed(steps), strict=False)):
                found.append((min(len(above), len(steps)), path))
        return sorted(path for agreed, path in found if agreed == max(found)[0])

    def left_out(self, lists: Iterable[ImageList]) -> list[str]:
        used = {path for it in lists for path in it.files}
        notes, homes = [], {path.rpartition(os.sep)[0] for path in used}
        unused: Counter[str] = Counter()
        for steps, paths in self.folders.items():
            unused["/".join(steps) or "."] += sum(path not in used for path in paths)
        if unused := +unused:
            places = first_few(f"{name}/ ({count})" for name, count in unused.most_common())
            notes.append(
                f"left out {unused.total():,} images that have no label or no split: {places}"
            )
        if others := [path for path in self.others if path.rpartition(os.sep)[0] in homes]:
            kinds = first_few(dict.fromkeys(PurePath(it).suffix or "no suffix" for it in others))
            notes.append(f"left out {len(others):,} files that aren't readable images ({kinds})")
        return notes


def first_few(words: Iterable[str]) -> str:
    words = list(words)
    return ", ".join(words[:5]) + (f" and {len(words) - 5:,} more" if words[5:] else "")


def strip_wrappers(folders: Folders, classes: Iterable[str] = ()) -> tuple[list[str], Folders]:
    """Without the lone folders that an archive leaves around its content, and their names."""
    wrappers, folders = [], {steps: paths for steps, paths in folders.items() if steps}
    while len(tops := {steps[0] for steps in folders}) == 1:
        inner = {steps[1:]: paths for steps, paths in folders.items() if steps[1:]}
        loose = len(folders.get((name := tops.pop(),), ()))
        if nfc(name) in classes or loose >= sum(map(len, inner.values())):
            break
        wrappers.append(name)
        folders = inner
    return wrappers, folders


def one_per_split(splits: dict[str, str | None], home: Path) -> dict[str, str]:
    """For each split in order, the one name that stands for it: `train` before `train_old`."""
    chosen = {}
    for split in SPLITS:
        names = [name for name in splits if splits[name] == split]
        names = [name for name in names if PurePath(name).stem.lower() == split] or names
        names = [name for name in names if "trainval" not in name.lower()] or names
        if len(names) > 1:
            raise UserError(
                f"{home}: {first_few(names)} could each be the {split} split. Move all but one "
                "away, or point Global.data_dir at the one list or table that you mean."
            )
        if names:
            chosen[split] = names[0]
    return chosen


def from_folders(tree: FileTree, notes: list[str], *, one_split: bool) -> SplitLists:
    """With `one_split`, folders are classes unless they can only be splits."""
    wrappers, folders = strip_wrappers(tree.folders)
    home = tree.root.joinpath(*wrappers)
    lists: SplitLists = {}
    known: set[str] = set()
    for split, (name, inside) in (_by_split(folders, home, one_split) if folders else {}).items():
        inner, inside = strip_wrappers(inside, known)
        origin, repeats = "/".join([*wrappers, name]) or "class folders", _repeats(inside)
        labels = {path: s[0] for s in inside if s[0] not in repeats for path in inside[s]}
        classes = set(map(nfc, labels.values()))
        # Loaders that want class folders make people put unlabelled images in one.
        if not classes or (known and len(classes) == 1 and not classes <= known):
            if split == "train":
                raise UserError(f"{tree.root / origin} has images, but no labels. {LAYOUT_HINT}")
            stray = "".join(f" ({it} is not a training class)" for it in classes)
            notes.append(f"{origin} has no labels{stray}")
            continue
        files = sorted(labels, key=lambda it: (nfc(labels[it]), it.replace(os.sep, "\0")))
        lists[split] = ImageList(home / name, files, [labels[it] for it in files], origin=origin)
        known = classes if split == "train" else known
        if split == "train" and "*" not in name:
            present = [e.name for e in visible_entries(home.joinpath(name, *inner)) if e.is_dir()]
            if empty := [it for it in present if nfc(it) not in classes and it not in repeats]:
                notes.append(f"not a class, since it holds no images: {first_few(empty)}")
    if not lists:
        raise UserError(f"{tree.root} has images, but no labels for them. {LAYOUT_HINT}")
    return lists


def _repeats(folders: Folders) -> set[str]:
    """Folders that hold all the other classes again, as an archive that was packed twice does."""
    inner = defaultdict(set)
    for top, *rest in folders:
        inner[top].update(rest[:1])
    return {
        top
        for top, names in inner.items()
        if 1 < len(names) == len(inner) - 1 and top not in names and names <= inner.keys()
    }


def _by_split(folders: Folders, home: Path, one_split: bool) -> dict[str, tuple[str, Folders]]:
    """Each split's name as written, and its folders. A class may be named `train` too."""
    tops = {steps[0] for steps in folders}
    nested = {steps[0] for steps in folders if steps[1:]}
    seconds = {steps[1] if steps[1:] else "" for steps in folders}
    named = {name for name in tops if split_named(name)}
    strangers: set[str] = set()
    if named != tops and all(map(split_named, seconds)) and len(set(map(split_named, seconds))) > 1:
        depth, names = 1, seconds
    elif named == tops and (nested or len(set(map(split_named, tops))) == len(tops) > 1):
        depth, names = 0, named
    elif named & nested and not one_split:
        depth, names, strangers = 0, named, tops - named
    else:
        return {"train": ("", folders)}
    chosen = one_per_split({name: split_named(name) for name in sorted(names)}, home)
    # Beside a lone split, one folder of loose images is harmless; more may be anything.
    if (len(chosen) == 1 or "train" not in chosen) and (strangers & nested or len(strangers) > 1):
        raise UserError(
            f"{home}: can't tell whether {first_few(sorted(strangers))} beside "
            f"{first_few(sorted(names))} are classes or splits. Name splits train, val and test."
        )
    return {
        split: (
            f"{'*/' * depth}{name}/",
            {s[:depth] + s[depth + 1 :]: it for s, it in folders.items() if s[depth] == name},
        )
        for split, name in chosen.items()
    }
