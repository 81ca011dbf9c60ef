"""CIFAR-10 and CIFAR-100, in their Python or binary form, archived or extracted."""

import io
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal

import numpy as np

from ppcomo.data.download import Download
from ppcomo.data.source import SOURCES, Dataset, Request, Source
from ppcomo.utils import pickles
from ppcomo.utils.errors import UserError
from ppcomo.utils.settings import Location

SITE = "https://www.cs.toronto.edu/~kriz"
MAX_ARCHIVE_BYTES = 2**30
IMAGE_BYTES = 3 * 32 * 32


@dataclass(frozen=True)
class Form:
    """One published layout."""

    folder: str
    archive: str
    train: Sequence[str]
    test: Sequence[str]
    names: str

    def files(self, train: bool) -> list[str]:
        return [self.names, *(self.train if train else self.test)]


class Cifar(Source):
    data_file: Location | None = None
    download: bool = True
    backend: Literal["pil", "cv2"] = "pil"
    """PaddleClas's choice of image type. Both give the same pixels."""

    pickled: ClassVar[Form]
    binary: ClassVar[Form]
    checksum: ClassVar[str]
    prefix: ClassVar[str]
    """Of the pickles' keys for labels and their names."""
    label_bytes: ClassVar[int]

    def read(self, request: Request) -> Dataset:
        place = self.data_file or self._find(request.data_dir)
        pickled, binary = self.pickled.files(request.train), self.binary.files(request.train)
        files = _read_files(place, {*pickled, *binary})
        is_binary = self.binary.names in files or binary[1] in files
        wanted = binary if is_binary else pickled
        if missing := [name for name in wanted if name not in files]:
            raise UserError(f"{place} lacks {self.name}'s file `{missing[0]}`")
        parse = self._parse_binary if is_binary else self._parse_pickled
        try:
            names, planes, labels = parse(place, {name: files[name] for name in wanted})
            images = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{place} is damaged or is not {self.name} ({error!r})") from None
        return Dataset(np.ascontiguousarray(images, np.uint8), labels.astype(np.int64), names)

    def _find(self, data_dir: Path) -> Path:
        forms = (self.pickled, self.binary)
        for name in [form.folder for form in forms] + [form.archive for form in forms]:
            if (data_dir / name).exists():
                return data_dir / name
        if any((data_dir / form.names).is_file() for form in forms):
            return data_dir
        if not self.download:
            raise UserError(f"{data_dir} has no {self.pickled.archive}, and `download` is off")
        return Download(f"{SITE}/{self.pickled.archive}", self.checksum).fetch(data_dir)

    def _parse_pickled(
        self, place: Path, files: dict[str, bytes]
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        meta, *batches = (_unpickle(data, place / name) for name, data in files.items())
        return (
            [_text(name) for name in meta[f"{self.prefix}label_names"]],
            np.concatenate([batch["data"] for batch in batches]),
            np.concatenate([batch[f"{self.prefix}labels"] for batch in batches]),
        )

    def _parse_binary(
        self, place: Path, files: dict[str, bytes]
    ) -> tuple[list[str], np.ndarray, np.ndarray]:
        names, *batches = files.values()
        start = self.label_bytes
        records = np.frombuffer(b"".join(batches), np.uint8).reshape(-1, start + IMAGE_BYTES)
        return names.decode("utf-8-sig").split(), records[:, start:], records[:, start - 1]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(data: bytes, name: Path) -> dict[str, Any]:
    # Subsets that people write with Python 3 have bytes where the originals have text.
    return {_text(key): value for key, value in pickles.load(io.BytesIO(data), name).items()}


def _read_files(place: Path, names: set[str]) -> dict[str, bytes]:
    """Those of `names` that a folder or an archive holds. An archive is never unpacked to disk."""
    if place.is_dir():
        return {name: (place / name).read_bytes() for name in names if (place / name).is_file()}
    files = {}
    try:
        with tarfile.open(place) as archive:
            for member in archive:
                if member.offset_data + member.size > MAX_ARCHIVE_BYTES:
                    raise UserError(f"{place} unpacks to more than 1 GiB, too much for CIFAR")
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
    except FileNotFoundError:
        raise UserError(f"{place} does not exist") from None
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        raise UserError(f"{place} is damaged or cut short; delete it and try again") from None
    return files


@SOURCES.register
class Cifar100(Cifar):
    pickled = Form("cifar-100-python", "cifar-100-python.tar.gz", ["train"], ["test"], "meta")
    binary = Form(
        "cifar-100-binary",
        "cifar-100-binary.tar.gz",
        ["train.bin"],
        ["test.bin"],
        "fine_label_names.txt",
    )
    checksum = "md5:eb9058c3a382ffc7106e4002c42a8d85"
    prefix = "fine_"
    label_bytes = 2


@SOURCES.register
class Cifar10(Cifar):
    pickled = Form(
        "cifar-10-batches-py",
        "cifar-10-python.tar.gz",
        [f"data_batch_{number}" for number in range(1, 6)],
        ["test_batch"],
        "batches.meta",
    )
    binary = Form(
        "cifar-10-batches-bin",
        "cifar-10-binary.tar.gz",
        [f"data_batch_{number}.bin" for number in range(1, 6)],
        ["test_batch.bin"],
        "batches.meta.txt",
    )
    checksum = "md5:c58f30108f718f92721af3b95e74349a"
    prefix = ""
    label_bytes = 1
