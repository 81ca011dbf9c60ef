"""Classes keep their identity: a label means the same to the network, wherever it was written."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ppcomo.data.source import Dataset
from ppcomo.utils.errors import UserError, suggest

log = logging.getLogger(__name__)
MAX_IMPLIED_CLASSES = 1_000_000
_NUMBER = re.compile(r"(-?[0-9]{1,18})(?:\.0*)?")


class OtherClasses(UserError):
    pass


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def number_of(label: str) -> int:
    return int(label.partition(".")[0])


def nfc(name: str) -> str:
    """macOS spells accents in file names its own way."""
    return unicodedata.normalize("NFC", name)


def casefold(name: str) -> str:
    """The same for names that differ only in letter case, width or kind of space."""
    return unicodedata.normalize("NFKC", name).casefold()


def labels_as_names(labels: Iterable[str]) -> dict[str, str]:
    """Each label as its class's name, in order: by value if all are numbers, so 9 before 10."""
    names = sorted((nfc(label), label) for label in set(labels))
    if all(is_number(name) for name, _ in names):
        names.sort(key=lambda it: number_of(it[0]))
    return {label: name for name, label in names}


def folder_names(files: Iterable[str], labels: Iterable[int]) -> dict[int, str] | None:
    """Each label's folder, if the folders and the labels divide the files alike."""
    homes = (file.replace("\\", "/").rpartition("/")[0] for file in files)
    pairs = {(n, home.rpartition("/")[2]) for n, home in set(zip(labels, homes, strict=True))}
    names = {label: nfc(folder) for label, folder in sorted(pairs)}
    return names if len(pairs) == len(names) == len(set(names.values())) else None


def folders_in_order(dataset: Dataset) -> list[str] | None:
    """The folder of each of a list's class numbers, if there is one."""
    if dataset.class_names or not isinstance(dataset.images, list):
        return None
    folders = folder_names(dataset.images, dataset.labels.tolist()) or {}
    if len(folders) < 2 or max(folders) >= MAX_IMPLIED_CLASSES:
        return None
    return [folders.get(label, f"/{label}") for label in range(max(folders) + 1)]


def with_classes(dataset: Dataset, known: list[str] | None) -> Dataset:
    """The data set in the numbers of a network that has the `known` classes, or only numbers."""
    own = dataset.class_names
    if own == known:
        return dataset
    if known is None:
        if own and all(map(is_number, own)):
            numbers = np.array([number_of(name) for name in own])
            return replace(dataset, labels=numbers[dataset.labels], class_names=None)
        return dataset
    used = np.unique(dataset.labels).tolist()
    names = {label: own[label] for label in used} if own else _names_of(dataset, used, known)
    places = {name: number for number, name in enumerate(known)}
    for label, name in names.items():
        if name not in places:
            raise OtherClasses(
                f"{dataset.locate_label(label)}: the network is trained on other classes, and has "
                f"no class {name}. {suggest(name, known[:1000])[:200]}"
            )
    numbers = np.array([places[names[label]] for label in used], np.int64)
    return replace(
        dataset, labels=numbers[np.searchsorted(used, dataset.labels)], class_names=known
    )


def _names_of(dataset: Dataset, used: list[int], known: list[str]) -> dict[int, str]:
    """What bare numbers stand for: the classes' folders, their names, or else their places."""
    by_place = {label: known[label] for label in used if 0 <= label < len(known)}
    files = dataset.images if isinstance(dataset.images, list) else None
    folders = files and folder_names(files, dataset.labels.tolist())
    if folders and set(folders.values()) <= set(known):
        if folders != by_place:
            log.info("The list numbers the classes in its own way, so they go by their folders")
        return folders
    numerals = {number_of(name): name for name in known if is_number(name)}
    if len(numerals) < len(known) or not numerals.keys() >= set(used):
        dataset.check_labels(len(known))
        return by_place
    by_name = {label: numerals[label] for label in used}
    if len(by_place) == len(used) and by_place != by_name:
        label = next(label for label in used if by_place[label] != by_name[label])
        raise UserError(
            f"{dataset.locate_label(label)}: label {label} may be the class named "
            f"{by_name[label]}, or the network's class number {label}, which is named "
            f"{by_place[label]}. Put the images in folders that are named as their classes."
        )
    return by_name


def class_count(dataset: Dataset, given: int | None) -> int:
    """`given`, which is `Arch.class_num`, or the data's number of classes if that is left out."""
    if dataset.class_names is None:
        count = given or min(max(int(dataset.labels.max()), 0) + 1, MAX_IMPLIED_CLASSES)
    else:
        count = len(dataset.class_names)
        if given not in (None, count):
            raise UserError(f"Arch.class_num is {given}, but the data set has {count} classes")
    dataset.check_labels(count)
    return count
