"""What a data set is. The readers are in `datasets/`."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ppcomo.components import Component, Components, Listed
from ppcomo.data.images import read_image
from ppcomo.data.transform import BATCH_TRANSFORMS, TRANSFORMS, BatchTransform, Transform
from ppcomo.errors import UserError
from ppcomo.settings import Count

SOURCES = Components("data set", "ppcomo.data.datasets")


@dataclass(frozen=True)
class Dataset:
    images: np.ndarray | list[str]
    """Pixels, N x height x width x 3 uint8, or the paths of image files."""
    labels: np.ndarray
    class_names: list[str] | None = None
    """None where labels are bare numbers."""
    locate: Callable[[int], str] = "image {}".format
    """Where an image's label is written, for error messages."""

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, index: int) -> np.ndarray:
        image = self.images[index]
        return read_image(image) if isinstance(image, str) else image

    def take(self, indices: np.ndarray) -> "Dataset":
        images = self.images
        return replace(
            self,
            images=[images[i] for i in indices] if isinstance(images, list) else images[indices],
            labels=self.labels[indices],
            locate=lambda index: self.locate(indices[index]),
        )

    def sample(self, part: slice) -> "Dataset":
        """Part of a fixed shuffle, since files come sorted by class. Images keep their order."""
        return self.take(np.sort(np.random.default_rng(0).permutation(len(self))[part]))

    def fingerprint(self) -> int:
        """Tells data sets apart, and stays the same when one is moved to another folder."""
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
    class_names: list[str] | None
    """The classes that the network has, where they are known already."""


class Source(Component):
    """A `dataset` section: where images come from, and what is done to them."""

    mode: Literal["train", "test"] | None = None
    holdout: Count | None = None
    limit: Count | None = None
    transform_ops: list[Annotated[Transform, Listed(TRANSFORMS)]] | None = None
    batch_transform_ops: list[Annotated[BatchTransform, Listed(BATCH_TRANSFORMS)]] = Field(
        default_factory=list
    )

    def read(self, request: Request) -> Dataset:
        raise NotImplementedError

    def load(self, data_dir: Path, *, train: bool, class_names: list[str] | None = None) -> Dataset:
        """The images for training, or else for evaluation."""
        mode = self.mode or ("train" if train or self.holdout else "test")
        dataset = self.read(Request(data_dir, mode == "train", class_names))
        if len(dataset) <= (self.holdout or 0):
            amount = f"only {len(dataset)}, too few for `holdout`," if len(dataset) else "no"
            raise UserError(f"the data set {self.name} has {amount} {mode} images")
        if self.holdout:
            dataset = dataset.sample(slice(self.holdout, None) if train else slice(self.holdout))
        return dataset.sample(slice(self.limit)) if self.limit else dataset
