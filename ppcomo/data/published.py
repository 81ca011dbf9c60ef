"""Data sets of image files, kept in the layout that their publishers give them."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from filelock import FileLock

from ppcomo.data.archives import staging_folder, unpack
from ppcomo.data.download import Download
from ppcomo.data.source import Dataset, Request, Source
from ppcomo.utils.errors import UserError
from ppcomo.utils.files import numbered_lines, write_whole
from ppcomo.utils.settings import Location

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """One published file: a tar archive, or a list that is used as it is."""

    download: Download
    gives: Sequence[str]
    """Patterns of what it puts in the data set's folder."""
    inside: str = ""
    """The archive's top folder, where that is the data set's."""

    def is_in(self, root: Path) -> bool:
        whole = not staging_folder(root, self.download.file_name).exists()
        return whole and all(any(root.glob(pattern)) for pattern in self.gives)

    def install(self, file: Path, root: Path) -> None:
        if file.name in self.gives:
            with file.open("rb") as source, write_whole(root / file.name) as target:
                shutil.copyfileobj(source, target)
            return
        log.info("Unpacking %s into %s", file, root)
        unpack(file, root, self.inside)
        if not self.is_in(root):
            raise UserError(f"{file} is not the published archive: it lacks {self.gives[0]}")


class Published(Source):
    """Found in `image_root` or in `Global.data_dir`; else unpacked or downloaded into it."""

    image_root: Location | None = None
    download: bool = True

    folder: ClassVar[str]
    pieces: ClassVar[Sequence[Piece]]

    def read(self, request: Request) -> Dataset:
        return self.read_split(self._root(request.data_dir), request.train)

    def read_split(self, root: Path, train: bool) -> Dataset:
        raise NotImplementedError

    def _root(self, data_dir: Path) -> Path:
        roots = [self.image_root] if self.image_root else [data_dir / self.folder, data_dir]
        for root in roots:
            if all(piece.is_in(root) for piece in self.pieces):
                return root
        root = roots[0]
        files = {
            piece.download.file_name: self._file(piece, root, data_dir)
            for piece in self.pieces
            if not piece.is_in(root)
        }
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):  # Another run may be unpacking the same files.
            for piece in self.pieces:
                if not piece.is_in(root):
                    piece.install(files[piece.download.file_name], root)
        return root

    def _file(self, piece: Piece, root: Path, data_dir: Path) -> Path:
        name = piece.download.file_name
        for folder in (root, data_dir):
            if (folder / name).is_file():
                return folder / name
        if self.image_root or not self.download:
            addresses = " or ".join(piece.download.addresses)
            raise UserError(
                f"{self.name} is not in {root}. Fetch {addresses} and put it in "
                f"{self.image_root or data_dir}."
            )
        return piece.download.fetch(data_dir)


def by_class_folder(images: Path, files: Sequence[str], class_names: Sequence[str]) -> Dataset:
    """`files` are `<class>/<file>` under `images`."""
    numbers = {name: number for number, name in enumerate(class_names)}
    paths = [f"{images}/{file}" for file in files]
    labels = np.array([numbers.get(class_of(file), -1) for file in files], np.int64)
    if len(strays := np.flatnonzero(labels < 0)):
        raise UserError(f"{paths[strays[0]]} is of a class that the training list doesn't have")
    return Dataset(paths, labels, list(class_names), paths.__getitem__)


def class_of(file: str) -> str:
    return file.partition("/")[0]


def listed_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that isn't blank, with its place for an error message."""
    for number, line in numbered_lines(path):
        yield f"{path}, line {number}", line.replace("\\", "/")
