"""CIFAR-10 and CIFAR-100, in their Python or binary form, archived or extracted."""

import io
import tarfile
import zlib
from collections.abc import Sequence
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


class Cifar(Source):
    data_file: Location | None = None
    download: bool = True
    backend: Literal["pil", "cv2"] = "pil"
    """PaddleClas's choice of image type. Both give the same pixels."""

    stem: ClassVar[str]
    """Of the archives' names."""
    checksum: ClassVar[str]
    folders: ClassVar[tuple[str, str]]
    """Of the Python version and of the binary one, as are the `meta_files`, which name classes."""
    meta_files: ClassVar[tuple[str, str]]
    train_batches: ClassVar[Sequence[str]]
    test_batch: ClassVar[str]
    prefix: ClassVar[str] = ""
    """Of the pickles' keys for labels and their names."""
    label_bytes: ClassVar[int] = 1

    def read(self, request: Request) -> Dataset:
        place = self.data_file or self._find(request.data_dir)
        batches = self.train_batches if request.train else [self.test_batch]
        pickled = [self.meta_files[0], *batches]
        binary = [self.meta_files[1], *(f"{name}.bin" for name in batches)]
        files = _read_files(place, {*pickled, *binary})
        is_binary = binary[0] in files or binary[1] in files
        if missing := [name for name in (binary if is_binary else pickled) if name not in files]:
            raise UserError(f"{place} lacks {self.name}'s file `{missing[0]}`")
        try:
            if is_binary:
                data, start = b"".join(files[name] for name in binary[1:]), self.label_bytes
                records = np.frombuffer(data, np.uint8).reshape(-1, start + IMAGE_BYTES)
                names = files[binary[0]].decode("utf-8-sig").split()
                planes, labels = records[:, start:], records[:, start - 1]
            else:
                meta, *parts = (_unpickle(files[name], place / name) for name in pickled)
                names = [_text(name) for name in meta[f"{self.prefix}label_names"]]
                planes = np.concatenate([part["data"] for part in parts])
                labels = np.concatenate([part[f"{self.prefix}labels"] for part in parts])
            images = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{place} is damaged or is not {self.name} ({error!r})") from None
        return Dataset(np.ascontiguousarray(images, np.uint8), labels.astype(np.int64), names)

    def _find(self, data_dir: Path) -> Path:
        archives = [f"{self.stem}-{version}.tar.gz" for version in ("python", "binary")]
        for name in [*self.folders, *archives]:
            if (data_dir / name).exists():
                return data_dir / name
        if any((data_dir / name).is_file() for name in self.meta_files):
            return data_dir
        if not self.download:
            raise UserError(f"{data_dir} has no {archives[0]}, and `download` is off")
        return Download(f"{SITE}/{archives[0]}", self.checksum).fetch(data_dir)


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
    stem = "cifar-100"
    checksum = "md5:eb9058c3a382ffc7106e4002c42a8d85"
    folders = "cifar-100-python", "cifar-100-binary"
    meta_files = "meta", "fine_label_names.txt"
    train_batches = ("train",)
    test_batch = "test"
    prefix = "fine_"
    label_bytes = 2


@SOURCES.register
class Cifar10(Cifar):
    stem = "cifar-10"
    checksum = "md5:c58f30108f718f92721af3b95e74349a"
    folders = "cifar-10-batches-py", "cifar-10-batches-bin"
    meta_files = "batches.meta", "batches.meta.txt"
    train_batches = tuple(f"data_batch_{number}" for number in range(1, 6))
    test_batch = "test_batch"
