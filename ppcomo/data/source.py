"""What a data set is. The readers are in `datasets/`."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from ppcomo.data.images import AS_VIEWED, Decoding, read_image
from ppcomo.data.transform import BATCH_TRANSFORMS, TRANSFORMS, BatchTransform, Transform
from ppcomo.utils.errors import UserError
from ppcomo.utils.registry import Component, Components, Listed
from ppcomo.utils.settings import Count

SOURCES = Components("data set", "ppcomo.data.datasets")
SPLIT_WORDS = {
    split: re.compile(f"({words})(sets?|data|lists?|labels?|images?|imgs?)?")
    for split, words in {
        "train": "train|training|trainval|训练",
        "val": "val|valid|validate|validation|dev|eval|evaluation|验证",
        "test": "tests?|testing|测试",
    }.items()
}
SPLITS = tuple(SPLIT_WORDS)


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray | list[str]
    """Pixels, N x height x width x 3 uint8, or the paths of image files."""
    labels: np.ndarray
    class_names: list[str] | None = None
    """None where labels are bare numbers."""
    locate: Callable[[int], str] = "image {}".format
    """Where an image's label is written, for error messages."""
    origin: str = ""
    """Its folder or file, for the log."""
    identities: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))
    """A row of `data.identity` for each image, once the files have been read for it."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def hashes(self) -> np.ndarray:
        """Of the images' content, so copies have the same one."""
        assert len(self.identities) == len(self)
        return self.identities[:, -1]

    def pixels(self, index: int, decoding: Decoding = AS_VIEWED) -> np.ndarray:
        image = self.images[index]
        return read_image(image, decoding) if isinstance(image, str) else image

    def locate_label(self, label: int) -> str:
        return self.locate(int(np.argmax(self.labels == label)))

    def take(self, indices: np.ndarray) -> "Dataset":
        images = self.images
        return replace(
            self,
            images=[images[i] for i in indices] if isinstance(images, list) else images[indices],
            labels=self.labels[indices],
            locate=lambda index: self.locate(indices[index]),
            identities=self.identities[indices] if len(self.identities) else self.identities,
        )

    def without(self, unwanted: np.ndarray) -> "Dataset":
        return self.take(np.flatnonzero(~unwanted)) if unwanted.any() else self

    def limited(self, limit: int | None) -> "Dataset":
        return self.sample(slice(limit)) if limit else self

    def sample(self, part: slice) -> "Dataset":
        """Part of a fixed shuffle, since files come sorted by class. Images keep their order."""
        return self.take(np.sort(np.random.default_rng(0).permutation(len(self))[part]))

    def fingerprint(self) -> int:
        """Of the labels and the files' names, or a sample of the pixels, in their order."""
        content = self.images
        if isinstance(content, list):
            names = "/".join(path.replace("\\", "/").rpartition("/")[2] for path in content)
            content = np.frombuffer(names.encode("utf-8", "surrogatepass"), np.uint8)
        sample = np.ascontiguousarray(content[:: max(1, content.nbytes // 2**24)])
        return zlib.crc32(sample.data, zlib.crc32(self.labels.astype("<i8").tobytes()))

    def check_labels(self, class_num: int) -> None:
        wrong = np.flatnonzero((self.labels < 0) | (self.labels >= class_num))
        if len(wrong):
            from_one = self.labels.min() >= 1 and self.labels.max() == class_num
            cause = "Labels seem to start at 1, not 0" if from_one else "Check Arch.class_num"
            raise UserError(
                f"{self.locate(wrong[0])}: label {self.labels[wrong[0]]} is outside 0 to "
                f"{class_num - 1}. {cause}."
            )


@dataclass(frozen=True)
class Request:
    """What a reader is asked for."""

    data_dir: Path
    train: bool
    class_names: list[str] | None = None
    """The classes that the network has, where they are known already."""
    image_column: str | None = None
    label_column: str | None = None


@dataclass(frozen=True)
class Layout:
    """The splits that a source has, by the names in `SPLITS`. Each is read when it is needed."""

    readers: Mapping[str, Callable[[], Dataset]]
    notes: Sequence[str] = ()


def split_named(name: str) -> str | None:
    """The split that a name such as `Valid`, `seg_test` or `train_list` stands for."""
    words = [it.lower() for it in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|训练|验证|测试", name)]
    found = {split for split, form in SPLIT_WORDS.items() if any(map(form.fullmatch, words))}
    return found.pop() if len(found) == 1 else None


class Source(Component):
    """A `dataset` section: where images come from, and what is done to them."""

    mode: Literal["train", "val", "test"] | None = None
    holdout: Count | None = None
    limit: Count | None = None
    transform_ops: list[Annotated[Transform, Listed(TRANSFORMS)]] | None = None
    batch_transform_ops: list[Annotated[BatchTransform, Listed(BATCH_TRANSFORMS)]] = Field(
        default_factory=list
    )

    standard_split: ClassVar[bool] = True
    """Whether the splits are used as they come, so that scores compare with published ones."""

    def read(self, request: Request) -> Dataset:
        raise NotImplementedError

    def find(self, request: Request) -> Layout:
        """By default there are two splits, which `read` gives."""
        requests = {name: replace(request, train=name == "train") for name in ("train", "test")}
        return Layout({name: partial(self.read, it) for name, it in requests.items()})

    def place(self, data_dir: Path) -> Path:
        """Where the files lie. Their names within it stay the same when the data is moved."""
        return data_dir

    def load(self, data_dir: Path, *, train: bool) -> Dataset:
        """The training images, or else the others, as they are found."""
        layout = self.find(Request(data_dir, train))
        return self.read_split(layout, "train" if train else self.eval_split(layout) or "test")

    def eval_split(self, layout: Layout) -> str | None:
        wanted = [self.mode or "val", "val" if self.mode == "test" else "test"]
        return next((name for name in wanted if name in layout.readers), None)

    def read_split(self, layout: Layout, name: str) -> Dataset:
        if name not in layout.readers or not len(dataset := layout.readers[name]()):
            raise UserError(f"the data set {self.name} has no {name} images")
        return dataset
