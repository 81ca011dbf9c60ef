"""Splits and labels from the names of folders."""

import os
from collections import defaultdict
from pathlib import Path

from ppcomo.data.classes import tidy
from ppcomo.data.images import visible_entries
from ppcomo.data.layout.tree import HOW, Folders, Part, Tree, one_a_split, some, unwrapped
from ppcomo.data.source import split_named
from ppcomo.utils.errors import UserError


def from_folders(tree: Tree, notes: list[str], *, one_split: bool) -> dict[str, Part]:
    """With `one_split`, folders are classes unless they can only be splits."""
    wrappers, folders = unwrapped(tree.folders)
    if not folders:
        raise UserError(f"{tree.root} has images, but no labels for them. {HOW}")
    parts: dict[str, Part] = {}
    for split, (origin, inside) in _by_split(
        folders, tree.root.joinpath(*wrappers), one_split
    ).items():
        known = {tidy(name) for name in parts["train"].labels} if "train" in parts else set()
        inner, inside = unwrapped(inside, known)
        part = Part("/".join([*wrappers, origin]) or "class folders")
        repeats = _repeats(inside)
        pairs = [
            (s[0], path) for s, paths in inside.items() if s[0] not in repeats for path in paths
        ]
        for label, path in sorted(pairs, key=lambda it: (tidy(it[0]), it[1].replace(os.sep, "\0"))):
            part.files.append(path)
            part.labels.append(label)
        classes = {tidy(name) for name in part.labels}
        # Loaders that want class folders make people put unlabelled images in one.
        if not classes or (known and len(classes) == 1 and not classes <= known):
            if split == "train":
                raise UserError(f"{tree.root / part.origin} has images, but no labels. {HOW}")
            stray = "".join(f" ({name} is not a training class)" for name in classes)
            notes.append(f"{part.origin} has no labels{stray}")
            continue
        parts[split] = part
        if split == "train" and "*" not in origin:
            home = tree.root.joinpath(*wrappers, origin, *inner)
            empty = [e.name for e in visible_entries(home) if e.is_dir()]
            if empty := [
                name for name in empty if tidy(name) not in classes and name not in repeats
            ]:
                notes.append(f"not a class, since it holds no images: {some(empty)}")
    if not parts:
        raise UserError(f"{tree.root} has images, but no labels for them. {HOW}")
    return parts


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
    chosen = one_a_split({name: split_named(name) for name in sorted(names)}, home)
    # Beside a lone split, one folder of loose images is harmless; more may be anything.
    if (len(chosen) == 1 or "train" not in chosen) and (strangers & nested or len(strangers) > 1):
        raise UserError(
            f"{home}: can't tell whether {some(sorted(strangers))} beside {some(sorted(names))} "
            "are classes or splits. Name splits train, val and test."
        )
    return {
        split: (
            f"{'*/' * depth}{name}/",
            {s[:depth] + s[depth + 1 :]: it for s, it in folders.items() if s[depth] == name},
        )
        for split, name in chosen.items()
    }
