"""CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie, 2011), as whole images."""

import re
from pathlib import Path

from ppcomo.data.download import Download
from ppcomo.data.published import Piece, Published, by_class_folder, class_of, listed_lines
from ppcomo.data.source import SOURCES, Dataset
from ppcomo.utils.errors import UserError

FILES, LABELS, SPLIT = "images.txt", "image_class_labels.txt", "train_test_split.txt"


@SOURCES.register
class Cub200(Published):
    folder = "CUB_200_2011"
    pieces = (
        Piece(
            Download(
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
                "md5:97eceeb196236b17998738112f37df78",
            ),
            gives=[SPLIT, "images"],
            inside=folder,
        ),
    )

    def read_split(self, root: Path, train: bool) -> Dataset:
        files = _by_id(root / FILES, r".+/.+", "a path")
        labels = _by_id(root / LABELS, r"[0-9]{1,9}", "a class number")
        in_training = _by_id(root / SPLIT, r"[01]", "0 or 1")
        for name, column in {LABELS: labels, SPLIT: in_training}.items():
            if lacking := files.keys() - column.keys():
                raise UserError(f"{root / name} has no line for image {min(lacking)}")
        by_label = sorted(files, key=lambda image: int(labels[image]))
        names = dict.fromkeys(class_of(files[image]) for image in by_label)
        chosen = [files[image] for image in sorted(files) if int(in_training[image]) == train]
        return by_class_folder(root / "images", chosen, list(names))


def _by_id(path: Path, value: str, meaning: str) -> dict[int, str]:
    column = {}
    for place, line in listed_lines(path):
        if not (match := re.fullmatch(rf"([0-9]{{1,9}})\s+({value})", line)):
            raise UserError(f"{place}: expected an id and {meaning}, but found {line[:200]!r}")
        column[int(match[1])] = match[2]
    return column
