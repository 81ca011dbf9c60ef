"""Finding the user's data: its splits, classes and labels, from folders, lists or a table."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePath

from ppcomo.data.classes import (
    folded,
    folder_names,
    is_number,
    labelled,
    number_of,
    own_names,
    tidy,
)
from ppcomo.data.images import find_images, visible_entries
from ppcomo.data.label_files import (
    LIST_SUFFIXES,
    TABLE_SUFFIXES,
    Rows,
    read_class_names,
    read_labels,
)
from ppcomo.data.source import SPLITS, Found, Request, split_named
from ppcomo.errors import UserError

Folders = dict[tuple[str, ...], list[str]]
"""The images that lie directly in each folder, by the names on the way to it."""
MAX_LABEL_FILES = 20
"""A folder with more text files than this has one for each image, and none of them is a list."""
_CLASS_NAMES = re.compile(r"(labels?|class(es)?)([_ -]?(list|names?|map))?\.txt", re.I)
_WORKBOOKS = (".xlsx", ".xls", ".ods")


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


def find_data(place: Path, request: Request) -> Found:
    """`place` is a folder, a list or a table. Images without a split are given as `train`."""
    if not place.exists():
        raise UserError(f"{place} does not exist. {_HOW}")
    tree = Tree(place if place.is_dir() else place.parent)
    notes: list[str] = []
    if place.is_dir():
        parts, listed = _folders_or_lists(tree, request, notes)
        notes += tree.left_out(parts.values())
    else:
        parts, listed = _from_label_files(tree, _with_its_kin(place), request, notes), True
        if not parts:
            raise UserError(f"{place} gives no image a label. {_HOW}")
    names = _listed_classes(parts, tree, notes) if listed else None
    datasets = {
        split: labelled(it.files, it.labels, it.locate, names if listed else own_names(it.labels))
        for split, it in parts.items()
    }
    return Found.of(datasets, {split: it.origin for split, it in parts.items()}, notes)


_HOW = (
    "Point Global.data_dir at a folder that has a folder for each class, or at one that has "
    "train/ and val/ or test/, or at a list or table of images and labels."
)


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
    def _paths(self) -> set[str]:
        return {path for paths in self.folders.values() for path in paths}

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        """Tables leave out folders and suffixes, and Windows ignores the letter case."""
        index = defaultdict(list)
        for path in self._paths:
            name = folded(path.rpartition(os.sep)[2])
            for key in {name, name.rpartition(".")[0] or name}:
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

    def label_files(self) -> list[Path]:
        """Those that lie no deeper than the folders of the splits would."""
        depth = len(_unwrapped({k: v for k, v in self.folders.items() if k})[0]) + 1
        by_folder = defaultdict(list)
        for path in map(Path, self.others):
            if path.suffix.lower() in (*LIST_SUFFIXES, *TABLE_SUFFIXES, *_WORKBOOKS):
                by_folder[path.parent].append(path)
        return [
            path
            for folder, paths in by_folder.items()
            if len(self.steps(folder)) <= depth and len(paths) <= MAX_LABEL_FILES
            for path in paths
            if "submission" not in path.name.lower()  # Kaggle's has made-up labels.
        ]

    def left_out(self, parts: Iterable[Part]) -> list[str]:
        used = {path for part in parts for path in part.files}
        notes, homes = [], {path.rpartition(os.sep)[0] for path in used}
        unused: Counter[str] = Counter()
        for steps, paths in self.folders.items():
            unused["/".join(steps) or "."] += sum(path not in used for path in paths)
        if unused := +unused:
            places = _some(f"{name}/ ({count})" for name, count in unused.most_common())
            notes.append(f"left out {unused.total():,} images that have no labels: {places}")
        if others := [path for path in self.others if path.rpartition(os.sep)[0] in homes]:
            kinds = _some(dict.fromkeys(PurePath(path).suffix or "no suffix" for path in others))
            notes.append(f"left out {len(others):,} files that aren't readable images ({kinds})")
        return notes


def _some(words: Iterable[str]) -> str:
    words = list(words)
    return ", ".join(words[:5]) + (f" and {len(words) - 5:,} more" if words[5:] else "")


def _folders_or_lists(
    tree: Tree, request: Request, notes: list[str]
) -> tuple[dict[str, Part], bool]:
    """Class folders in split folders say most; then label files; then class folders alone."""
    if not tree.folders:
        raise UserError(f"{tree.root} holds no images. {_HOW}")
    folder_notes: list[str] = []
    try:
        folders, problem = _from_folders(tree, folder_notes), None
    except UserError as error:
        folders, problem = {}, error
    stands = len(folders) > 1 and len(set(folders[min(folders, key=SPLITS.index)].labels)) > 1
    try:
        listed = _from_label_files(tree, tree.label_files(), request, notes)
    except UserError:
        if not stands:
            raise
        listed = {}
    if listed and not stands:
        return listed, True
    if problem:
        raise problem
    _refuse_disagreement(folders, listed, tree)
    notes[:] = folder_notes + ([] if stands else notes)
    return folders, False


def _refuse_disagreement(folders: dict[str, Part], listed: dict[str, Part], tree: Tree) -> None:
    """A list may be a little out of date; one with other classes is a rival."""
    homes = {
        f: name for it in folders.values() for f, name in zip(it.files, it.labels, strict=True)
    }
    for part in listed.values():
        pairs = Counter(zip(map(homes.get, part.files), part.labels, strict=True))
        usual = {home: count for (home, _), count in reversed(pairs.most_common())}
        known = sum(count for (home, _), count in pairs.items() if home)
        if sum(count for home, count in usual.items() if home) < 0.9 * known:
            raise UserError(
                f"{tree.root}: {part.origin} and the class folders give the images different "
                "labels. Point Global.data_dir at that file to use it, or move it away."
            )


def _from_folders(tree: Tree, notes: list[str]) -> dict[str, Part]:
    folders = {steps: paths for steps, paths in tree.folders.items() if steps}
    if not folders:
        raise UserError(f"{tree.root} has images, but no labels for them. {_HOW}")
    wrappers, folders = _unwrapped(folders)
    parts: dict[str, Part] = {}
    for split, (origin, inside) in _by_split(folders, tree.root.joinpath(*wrappers)).items():
        known = {tidy(name) for name in parts["train"].labels} if "train" in parts else set()
        inner, inside = _unwrapped({k: v for k, v in inside.items() if k}, known)
        part = Part("/".join([*wrappers, origin]) or "class folders")
        pairs = [(steps[0], path) for steps, paths in inside.items() for path in paths]
        for label, path in sorted(pairs, key=lambda it: (tidy(it[0]), it[1].replace(os.sep, "\0"))):
            part.files.append(path)
            part.labels.append(label)
        classes = {tidy(name) for name in part.labels}
        # Loaders that want class folders make people put unlabelled images in one.
        if not classes or (known and len(classes) == 1 and not classes <= known):
            if split == "train":
                raise UserError(f"{tree.root / part.origin} has images, but no labels. {_HOW}")
            notes.append(f"{part.origin} has no labels")
            continue
        parts[split] = part
        if split == "train" and "*" not in origin:
            home = tree.root.joinpath(*wrappers, origin, *inner)
            empty = [e.name for e in visible_entries(home) if e.is_dir()]
            if empty := [name for name in empty if tidy(name) not in classes]:
                notes.append(f"not a class, since it holds no images: {_some(empty)}")
    if not parts:
        raise UserError(f"{tree.root} has images, but no labels for them. {_HOW}")
    return parts


def _unwrapped(folders: Folders, classes: Iterable[str] = ()) -> tuple[list[str], Folders]:
    """Without the lone folders that an archive leaves around its content, and their names."""
    wrappers = []
    while len(tops := {steps[0] for steps in folders}) == 1:
        inner = {steps[1:]: paths for steps, paths in folders.items() if steps[1:]}
        loose = len(folders.get((name := tops.pop(),), ()))
        if tidy(name) in classes or loose >= sum(map(len, inner.values())):
            break
        wrappers.append(name)
        folders = inner
    return wrappers, folders


def _by_split(folders: Folders, home: Path) -> dict[str, tuple[str, Folders]]:
    """Each split's name as written, and its folders. A class may be named `train` too."""
    tops = {steps[0] for steps in folders}
    nested = {steps[0] for steps in folders if steps[1:]}
    seconds = {steps[1] if steps[1:] else "" for steps in folders}
    named = {name for name in tops if split_named(name)}
    if named == tops or any(split_named(name) == "train" for name in named & nested):
        depth, names, strangers = 0, named, nested - named
    elif all(map(split_named, seconds)) and len(set(map(split_named, seconds))) > 1:
        depth, names, strangers = 1, seconds, set()
    elif named & nested:
        depth, names, strangers = 0, named, nested - named
    else:
        return {"train": ("", folders)}
    chosen = _one_a_split({name: split_named(name) for name in sorted(names)}, home)
    if strangers and (len(chosen) == 1 or "train" not in chosen):
        raise UserError(
            f"{home}: can't tell whether {_some(sorted(strangers))} beside {_some(sorted(names))} "
            "are classes or splits. Name splits train, val and test."
        )
    return {
        split: (
            f"{'*/' * depth}{name}/",
            {s[:depth] + s[depth + 1 :]: it for s, it in folders.items() if s[depth] == name},
        )
        for split, name in chosen.items()
    }


def _one_a_split(splits: dict[str, str | None], home: Path) -> dict[str, str]:
    """For each split in order, the one name that stands for it: `train` before `train_old`."""
    chosen = {}
    for split in SPLITS:
        names = [name for name in splits if splits[name] == split]
        names = [name for name in names if PurePath(name).stem.lower() == split] or names
        if len(names) > 1:
            raise UserError(
                f"{home}: {_some(names)} could each be the {split} split. Move all but one away, "
                "or point Global.data_dir at the one list or table that you mean."
            )
        if names:
            chosen[split] = names[0]
    return chosen


def _with_its_kin(file: Path) -> list[Path]:
    """A training list brings the validation and test lists beside it."""
    if split_named(file.stem) != "train":
        return [file]
    beside = [Path(entry.path) for entry in visible_entries(file.parent)]
    kin = [it for it in beside if it.suffix == file.suffix and split_named(it.stem) in SPLITS[1:]]
    return [file, *kin]


def _from_label_files(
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
        if path.suffix.lower() in _WORKBOOKS:
            if not any(it.suffix.lower() in TABLE_SUFFIXES for it in paths):
                raise UserError(f"{path} may hold labels: save it as CSV, or move it away")
        elif not re.match("readme|licen[cs]e", path.name, re.I):
            rows = read_labels(path, partial(tree.matches, folder=path.parent), request, heading)
            if rows and any(rows.labels):
                tables[tree.name(path)], heading = rows, heading or rows.heading
            elif rows or path.suffix.lower() in TABLE_SUFFIXES:
                notes.append(f"{tree.name(path)} gives no image a label")
    splits = {name: split_of(rows.path) or "train" for name, rows in tables.items()}
    parts: dict[str, Part] = {}
    for split, name in _one_a_split(dict(splits), tree.root).items():
        parts = _placed(tables[name], split, tree, notes) | parts
    return {split: parts[split] for split in SPLITS if split in parts}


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
    found = tree.matches(name, folder) or [str(folder / name)]
    if len(found) > 1:
        found = [it for it in found if (_split_of(it, tree) or "train") == split] or found
        found = [it for it in found if rows.labels[index] in tree.steps(it)[:-1]] or found
    if len(found) > 1:
        choices = _some(map(tree.name, found))
        raise UserError(f"{rows.locate(index)}: {name} could be any of {choices}; give its folder")
    return found[0]


def _listed_classes(parts: dict[str, Part], tree: Tree, notes: list[str]) -> dict[str, str] | None:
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
                    f"names has the numbers 0 to {max(names)}, not {stray}. Do labels start at 1?"
                )
    else:
        used = sorted(set(numbers.values()))
        names = folder_names(first.files, map(numbers.__getitem__, first.labels))
        if not names or len(names) < max(len(used), 2):
            if used == list(range(len(used))):
                return None
            names = {number: str(number) for number in used}
    return {str(n): names[n] for n in sorted(names)} | {it: names[n] for it, n in numbers.items()}


def _names_classes(path: Path) -> bool:
    return bool(_CLASS_NAMES.fullmatch(path.name))


def _names_beside(path: Path, lists: set[Path]) -> dict[int, str] | None:
    beside = [Path(entry.path) for entry in visible_entries(path.parent)]
    files = [it for it in beside if _names_classes(it) and it not in lists]
    namings = [read_class_names(file) for file in files]
    if any(names != namings[0] for names in namings):
        raise UserError(f"{_some(map(str, files))} name the classes differently; keep one")
    return namings[0] if namings else None
