"""Food-101, Stanford Dogs, Caltech-256, MIT Indoors and CUB-200, in their publishers' layouts."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from filelock import FileLock

from ppcomo.data.download import Download
from ppcomo.data.images import has_image_suffix, visible_entries
from ppcomo.data.source import SOURCES, Dataset, Request, Source
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines, read_text
from ppcomo.utils.settings import Location, Whole


class Published(Source):
    """Found in `image_root` or in `Global.data_dir`; else unpacked or downloaded into it."""

    image_root: Location | None = None
    download: bool = True

    folder: ClassVar[str]
    downloads: ClassVar[Sequence[Download]]

    def _root(self, data_dir: Path) -> Path:
        roots = [self.image_root] if self.image_root else [data_dir / self.folder, data_dir]
        for root in roots:
            if all(it.is_installed(root) for it in self.downloads):
                return root
        root = roots[0]
        missing = [it for it in self.downloads if not it.is_installed(root)]
        files = [self._fetch(it, root, data_dir) for it in missing]
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):  # Another run may be unpacking the same files.
            for download, file in zip(missing, files, strict=True):
                if not download.is_installed(root):
                    download.install(file, root)
        return root

    def _fetch(self, download: Download, root: Path, data_dir: Path) -> Path:
        for folder in (root, data_dir):
            if (file := folder / download.file_name).is_file():
                return file
        if self.image_root or not self.download:
            raise UserError(
                f"{self.name} is not in {root}. Fetch {' or '.join(download.addresses)} and put "
                f"it in {self.image_root or data_dir}."
            )
        return download.fetch(data_dir)


def _dataset(images: Path, files: Sequence[str], classes: Iterable[str]) -> Dataset:
    """`files` are `<class>/<file>` under `images`. Classes are numbered as they first appear."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}
    paths = [f"{images}/{file}" for file in files]
    labels = np.array([numbers.get(_class_of(file), -1) for file in files], np.int64)
    if len(strays := np.flatnonzero(labels < 0)):
        raise UserError(f"{paths[strays[0]]} is of a class that the training list doesn't have")
    return Dataset(paths, labels, list(numbers), paths.__getitem__)


def _class_of(file: str) -> str:
    return file.partition("/")[0]


def _match_lines(path: Path, pattern: str, meaning: str) -> Iterator[re.Match[str]]:
    for number, text in numbered_lines(path):
        if not (match := re.fullmatch(pattern, line := text.replace("\\", "/"))):
            raise UserError(f"{path}, line {number}: expected {meaning}, but found {line[:200]!r}")
        yield match


@SOURCES.register
class Food101(Published):
    """Bossard, Guillaumin and Van Gool, ECCV 2014."""

    folder = "food-101"
    downloads = (
        Download(
            "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
            "md5:85eeb15f3717b99a5da872d97d918f87",
            contents=["meta/train.json", "images"],
            top_folder=folder,
        ),
    )

    def read(self, request: Request) -> Dataset:
        root = self._root(request.data_dir)
        training = self._read_list(root / "meta/train.json")
        listed = training if request.train else self._read_list(root / "meta/test.json")
        files = [file for name in sorted(listed) for file in listed[name]]
        return _dataset(root / "images", files, sorted(training))

    def _read_list(self, path: Path) -> dict[str, list[str]]:
        text = read_text(path)
        try:
            return {name: [it + ".jpg" for it in stems] for name, stems in json.loads(text).items()}
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path} is damaged: it should map each class to its images") from None


@SOURCES.register
class StanfordDogs(Published):
    """Khosla, Jayadevaprakash, Yao and Fei-Fei, FGVC 2011; as whole images."""

    folder = "stanford_dogs"
    downloads = (
        Download(
            "http://vision.stanford.edu/aditya86/ImageNetDogs/images.tar",
            "sha256:a443fc2f9a851aa1a7b8e4fa4af94b8459fce2c9f5a2f4dd4669cf9673a4ec58",
            snapshot="20250724000413",
            contents=["Images"],
        ),
        Download(
            "http://vision.stanford.edu/aditya86/ImageNetDogs/lists.tar",
            "sha256:34b47cacd9a98b5d150e084f24d29391c084c55272295ec65c85651bc35f4d6c",
            snapshot="20241221112710",
            contents=["train_list.mat", "test_list.mat"],
        ),
    )

    def read(self, request: Request) -> Dataset:
        root = self._root(request.data_dir)
        training = self._read_list(root / "train_list.mat")
        files = training if request.train else self._read_list(root / "test_list.mat")
        by_label = sorted(training, key=training.__getitem__)
        return _dataset(root / "Images", list(files), map(_class_of, by_label))

    def _read_list(self, path: Path) -> dict[str, int]:
        """Each file's label. The labels give the classes' order, which is not alphabetical."""
        from scipy.io import loadmat

        try:
            content = loadmat(str(path))
            files = [str(cell[0]) for cell in content["file_list"].ravel()]
            return dict(zip(files, content["labels"].ravel().tolist(), strict=True))
        except Exception as why:  # A damaged file can make the parser raise anything.
            raise UserError(f"{path} is damaged or is not Stanford Dogs' list ({why!r})") from None


class Caltech256(Published):
    """Griffin, Holub and Perona, 2007. It comes with no split, so one is drawn here."""

    split_seed: Whole = 0

    training_images: ClassVar[int]
    """Of each class."""
    test_images: ClassVar[int] = 20
    folder = "256_ObjectCategories"
    downloads = (
        Download(
            "https://data.caltech.edu/records/nyy15-4j048/files/256_ObjectCategories.tar",
            "md5:67b4f42ca05d46448c6bb8ecd2220f6d",
            contents=["[0-9][0-9][0-9].*/*"],
            top_folder=folder,
        ),
    )

    def read(self, request: Request) -> Dataset:
        root = self._root(request.data_dir)
        folders = sorted(path.name for path in root.glob("[0-9][0-9][0-9].*") if path.is_dir())
        names = [name for name in folders if not name.endswith(".clutter")]
        needed, files = self.test_images + self.training_images, []
        split = slice(self.test_images, needed) if request.train else slice(self.test_images)
        for name in names:
            # Not at any depth: 056.dog holds a stray folder with a picture in it.
            entries = [entry.name for entry in visible_entries(root / name) if entry.is_file()]
            images = [f"{name}/{file}" for file in entries if has_image_suffix(file)]
            if len(images) < needed:
                raise UserError(
                    f"{root / name} has {len(images)} images, but {self.name} needs {needed}"
                )
            files += sorted(sorted(images, key=self._shuffle_key)[split])
        return _dataset(root, files, names)

    def _shuffle_key(self, file: str) -> bytes:
        """A hash, unlike a random generator, draws the same on every machine and version."""
        return hashlib.sha256(f"{self.split_seed}/{file}".encode(errors="replace")).digest()


@SOURCES.register
class Caltech30(Caltech256):
    training_images = 30


@SOURCES.register
class Caltech60(Caltech256):
    training_images = 60


@SOURCES.register
class MitIndoors(Published):
    """67 scenes. Quattoni and Torralba, CVPR 2009."""

    folder = "indoorCVPR_09"
    downloads = (
        Download(
            "http://groups.csail.mit.edu/vision/LabelMe/NewImages/indoorCVPR_09.tar",
            "sha1:0b252516e746ba428b96af408d2e8162d9b08ac5",  # vipy's; MIT publishes none.
            snapshot="20210422054918",
            contents=["Images"],
        ),
        *(
            Download(f"https://web.mit.edu/torralba/www/{name}", None, contents=[name])
            for name in ("TrainImages.txt", "TestImages.txt")
        ),
    )

    def read(self, request: Request) -> Dataset:
        root = self._root(request.data_dir)
        training = self._read_list(root / "TrainImages.txt")
        files = training if request.train else self._read_list(root / "TestImages.txt")
        return _dataset(root / "Images", files, sorted(map(_class_of, training)))

    def _read_list(self, path: Path) -> list[str]:
        return [line[0] for line in _match_lines(path, "[^/<][^/]*/[^/]*", "<class>/<file>")]


@SOURCES.register
class Cub200(Published):
    """CUB-200-2011. Wah, Branson, Welinder, Perona and Belongie, 2011; as whole images."""

    folder = "CUB_200_2011"
    downloads = (
        Download(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            "md5:97eceeb196236b17998738112f37df78",
            contents=["train_test_split.txt", "images"],
            top_folder=folder,
        ),
    )

    def read(self, request: Request) -> Dataset:
        root = self._root(request.data_dir)
        label_file, split_file = root / "image_class_labels.txt", root / "train_test_split.txt"
        files = self._read_list(root / "images.txt", r".+/.+", "a path")
        labels = self._read_list(label_file, r"[0-9]{1,9}", "a class number")
        is_train = self._read_list(split_file, r"[01]", "0 or 1")
        for path, column in {label_file: labels, split_file: is_train}.items():
            if lacking := files.keys() - column.keys():
                raise UserError(f"{path} has no line for image {min(lacking)}")
        by_label = sorted(files, key=lambda image: int(labels[image]))
        chosen = [files[image] for image in sorted(files) if int(is_train[image]) == request.train]
        return _dataset(root / "images", chosen, (_class_of(files[image]) for image in by_label))

    def _read_list(self, path: Path, value: str, meaning: str) -> dict[int, str]:
        lines = _match_lines(path, rf"([0-9]{{1,9}})\s+({value})", f"an id and {meaning}")
        return {int(line[1]): line[2] for line in lines}
