"""Finding the user's data: its splits, classes and labels, from folders, lists or a table."""

from collections import Counter
from pathlib import Path

from ppcomo.data.classes import labelled, own_names
from ppcomo.data.layout.folders import from_folders
from ppcomo.data.layout.lists import from_label_files, label_files_in, listed_classes, with_its_kin
from ppcomo.data.layout.tree import HOW, Part, Tree
from ppcomo.data.source import Found, Request
from ppcomo.utils.errors import UserError


def find_data(place: Path, request: Request, *, one_split: bool = False) -> Found:
    """`place` is a folder, a list or a table. Images without a split are given as `train`."""
    if not place.exists():
        raise UserError(f"{place} does not exist. {HOW}")
    tree = Tree(place if place.is_dir() else place.parent)
    notes: list[str] = []
    if place.is_dir():
        parts = _folders_or_lists(tree, request, notes, one_split)
        notes += tree.left_out(parts.values())
    elif not (parts := from_label_files(tree, with_its_kin(place), request, notes)):
        raise UserError(f"{place} gives no image a label. {HOW}")
    listed = {split: part for split, part in parts.items() if part.rows}
    names = listed_classes(listed) if listed else None
    datasets = {
        split: labelled(it.files, it.labels, it.locate, names if it.rows else own_names(it.labels))
        for split, it in parts.items()
    }
    return Found.of(datasets, {split: it.origin for split, it in parts.items()}, notes)


def _folders_or_lists(
    tree: Tree, request: Request, notes: list[str], one_split: bool
) -> dict[str, Part]:
    """Class folders in split folders say most; then label files; then class folders alone."""
    if not tree.folders:
        raise UserError(f"{tree.root} holds no images. {HOW}")
    folder_notes: list[str] = []
    try:
        folders, problem = from_folders(tree, folder_notes, one_split=one_split), None
    except UserError as error:
        folders, problem = {}, error
    has_classes = any(len(set(part.labels)) > 1 for part in list(folders.values())[:1])
    complete = has_classes and len(folders) > 1
    try:
        listed = from_label_files(tree, label_files_in(tree), request, [] if complete else notes)
    except UserError:
        if not complete:
            raise
        listed = {}
    # A table of something else may lie beside class folders, and must not take their place.
    doubtful = {split: it for split, it in listed.items() if it.rows and not it.rows.is_sure}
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
