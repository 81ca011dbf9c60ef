"""A folder of images for each class."""

import unicodedata
from pathlib import Path

import numpy as np

from ppcomo.data.images import find_images, visible_entries
from ppcomo.data.source import SOURCES, Dataset, Request, Source
from ppcomo.errors import UserError, suggest
from ppcomo.settings import Location


@SOURCES.register
class ImageFolder(Source):
    """`train/<class>/` and `test/` (or `val/`) in `Global.data_dir`, or `image_root/<class>/`."""

    image_root: Location | None = None

    def read(self, request: Request) -> Dataset:
        folders = _class_folders(self.image_root or _split_folder(request.data_dir, request.train))
        names = request.class_names
        if names is None and not self.image_root and (request.data_dir / "train").is_dir():
            names = list(_class_folders(request.data_dir / "train"))
        names = names or list(folders)
        numbers = {name: number for number, name in enumerate(names)}
        paths: list[str] = []
        labels: list[int] = []
        for name, folder in folders.items():
            images = list(find_images(folder))
            if images and name not in numbers:
                hint = suggest(name, names[:1000])
                raise UserError(f"{folder}: the training data has no class {name}. {hint[:200]}")
            paths += images
            labels += [numbers[name] for _ in images]
        return Dataset(paths, np.array(labels, np.int64), names, paths.__getitem__)


def _split_folder(data_dir: Path, train: bool) -> Path:
    names = ["train"] if train else ["test", "val"]
    for name in names:
        if (data_dir / name).is_dir():
            return data_dir / name
    raise UserError(
        f"{data_dir} has no {'/ or '.join(names)}/ folder. Point -o Global.data_dir=FOLDER at "
        "one that holds train/ and test/ (or val/), each with a folder for every class."
    )


def _class_folders(root: Path) -> dict[str, str]:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder")
    # macOS spells accents in file names its own way.
    folders = {
        unicodedata.normalize("NFC", entry.name): entry.path
        for entry in visible_entries(root)
        if entry.is_dir()
    }
    if not folders:
        raise UserError(f"{root} should hold a folder for every class, but holds none")
    return dict(sorted(folders.items()))
