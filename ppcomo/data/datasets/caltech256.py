"""Caltech-256 (Griffin, Holub and Perona, 2007). It comes with no split, so one is drawn here."""

import hashlib
from pathlib import Path
from typing import ClassVar

from ppcomo.data.download import Download
from ppcomo.data.images import SUFFIXES, visible_entries
from ppcomo.data.published import Piece, Published, by_class_folder
from ppcomo.data.source import SOURCES, Dataset
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Whole

TEST_IMAGES = 20
CLASS_FOLDER = "[0-9][0-9][0-9].*"


class Caltech256(Published):
    split_seed: Whole = 0

    training_images: ClassVar[int]
    """Of each class."""
    folder = "256_ObjectCategories"
    pieces = (
        Piece(
            Download(
                "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
                "md5:67b4f42ca05d46448c6bb8ecd2220f6d",
            ),
            gives=[f"{CLASS_FOLDER}/*"],
            inside=folder,
        ),
    )

    def read_split(self, root: Path, train: bool) -> Dataset:
        folders = sorted(path.name for path in root.glob(CLASS_FOLDER) if path.is_dir())
        names = [name for name in folders if not name.endswith(".clutter")]
        needed, files = TEST_IMAGES + self.training_images, []
        for name in names:
            # Not at any depth: 056.dog holds a stray folder with a picture in it.
            entries = [entry.name for entry in visible_entries(root / name) if entry.is_file()]
            images = [f"{name}/{file}" for file in entries if file.lower().endswith(SUFFIXES)]
            if len(images) < needed:
                raise UserError(
                    f"{root / name} has {len(images)} images, but {self.name} needs {needed}"
                )
            images.sort(key=self._lot)
            files += sorted(images[TEST_IMAGES:needed] if train else images[:TEST_IMAGES])
        return by_class_folder(root, files, names)

    def _lot(self, file: str) -> bytes:
        """A hash, unlike a random generator, draws the same on every machine and version."""
        return hashlib.sha256(f"{self.split_seed}/{file}".encode(errors="replace")).digest()


@SOURCES.register
class Caltech30(Caltech256):
    training_images = 30


@SOURCES.register
class Caltech60(Caltech256):
    training_images = 60
