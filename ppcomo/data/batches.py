"""A data set as batches: decoded, transformed and made ahead of the step that needs them."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np

from ppcomo.data.images import Levels, UnreadableImage
from ppcomo.data.rng import BatchRng
from ppcomo.data.settings import Split
from ppcomo.data.source import Dataset
from ppcomo.data.transform import apply_transforms
from ppcomo.data.transforms.geometry import flipped
from ppcomo.data.transforms.pixels import decoding_for
from ppcomo.utils.distributed import SINGLE_PROCESS, ProcessGroup
from ppcomo.utils.errors import UserError
from ppcomo.utils.prefetch import prefetch_map

SMALL_IMAGE_BYTES = 128 * 128 * 3
"""Up to this size, decoded files are kept in memory and transformed together."""


@dataclass(frozen=True)
class Batch:
    images: np.ndarray
    """float32 NCHW, as a view of NHWC memory, which the fast kernels of both frameworks want."""
    targets: np.ndarray
    """Each image's share of each class: one-hot, unless images were mixed."""
    indices: np.ndarray
    """The images' places in the data set."""
    mirrored: np.ndarray | None = None
    """Which images are mirrored, in training with a mirror head."""

    @classmethod
    def empty(cls) -> "Batch":
        return cls(np.empty((0, 3, 0, 0), np.float32), np.empty((0, 0)), np.empty(0, np.intp))

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def labels(self) -> np.ndarray:
        return self.targets.argmax(axis=1)


class Batches:
    """The batches of one split. Each depends only on the seed, the epoch and its position."""

    def __init__(
        self,
        dataset: Dataset,
        split: Split,
        class_num: int,
        *,
        training: bool,
        seed: int = 0,
        batches_per_step: int = 1,
        group: ProcessGroup = SINGLE_PROCESS,
        levels: Levels | None = None,
    ) -> None:
        self.dataset = dataset
        self.split = split
        self.class_num = class_num
        self.seed = seed
        self.shuffle = training and split.sampler.shuffle
        self.decoding = decoding_for(split.dataset.transform_ops or (), levels)
        self.skipped: dict[int, str] = {}
        """Why each unreadable image was left out, under `skip_unreadable`."""
        self._cache: dict[int, np.ndarray] = {}
        self._cache_room = split.loader.cache_mb * 2**20
        self._cache_lock = threading.Lock()

        self.group = group
        self.step_size = split.sampler.batch_size * batches_per_step * group.world_size
        """The images of one step, in all processes together."""
        size, count = self.step_size, len(dataset)
        if training and count < 2 * group.world_size:
            raise UserError(f"training needs at least {2 * group.world_size} images, not {count}")
        self._bounds = [*range(0, count, size), count]
        if training and count > size and (rest := count % size):
            if split.sampler.drop_last:
                del self._bounds[-1]
            elif rest < 2 * group.world_size:  # Batch norm needs two, so they join the last batch.
                del self._bounds[-2]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def epoch(
        self, epoch: int = 0, start: int = 0, *, mirror: bool = False, sample: int | None = None
    ) -> Generator[Batch, None, None]:
        """This process's share, which may be empty, of each batch from position `start` on.

        `mirror` mirrors each image in every second epoch. `sample` gives that many random batches,
        unmixed.
        """
        order = np.arange(len(self.dataset))
        if self.shuffle or sample:
            np.random.default_rng([self.seed, epoch]).shuffle(order)
        mixes = [] if sample else self.split.dataset.batch_transform_ops
        rank, world_size = self.group.rank, self.group.world_size

        def make(position: int) -> Batch:
            step = order[self._bounds[position] : self._bounds[position + 1]]
            if not len(indices := np.array_split(step, world_size)[rank]):
                return Batch.empty()
            images, indices = self._load(indices, epoch)
            targets = np.zeros((len(indices), self.class_num), np.float32)
            targets[np.arange(len(indices)), self.dataset.labels[indices]] = 1
            for number, mix in enumerate(mixes, start=1):
                random = np.random.default_rng([self.seed, epoch, position, number, rank])
                images, targets = mix(images, targets, random)
            mirrored = BatchRng.of(self.seed, epoch, indices).alternating() if mirror else None
            images = np.ascontiguousarray(images if mirrored is None else flipped(images, mirrored))
            return Batch(images.transpose(0, 3, 1, 2), targets, indices, mirrored)

        return prefetch_map(make, range(start, len(self))[:sample], self.split.loader.num_workers)

    def _transform(self, images: np.ndarray, indices: np.ndarray, epoch: int) -> np.ndarray:
        rng = BatchRng.of(self.seed, epoch, indices)
        try:
            return apply_transforms(self.split.dataset.transform_ops or (), images, rng)
        except UserError as error:
            raise UserError(f"{self.dataset.locate(indices[0])}: {error}") from None

    def _load(self, indices: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The transformed images, and the indices of those that could be read."""
        if isinstance(self.dataset.images, np.ndarray):
            return self._transform(self.dataset.images[indices], indices, epoch), indices
        images = np.empty((0, 0, 0, 3), np.float32)
        filled = np.zeros(len(indices), bool)
        for rows, group in self._decoded_groups(indices):
            done = self._transform(group, indices[rows], epoch)
            if len(rows) == len(indices):
                return done, indices
            if not filled.any():
                images = np.empty((len(indices), *done.shape[1:]), np.float32)
            elif done.shape[1:] != images.shape[1:]:
                raise UserError(
                    f"{self.dataset.locate(indices[rows[0]])}: the transforms leave images of "
                    "different sizes; add ResizeImage and CropImage to transform_ops"
                )
            images[rows], filled[rows] = done, True
        if filled.all() or not filled.any():
            return images, indices[filled]
        return images[filled], indices[filled]

    def _decoded_groups(self, indices: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
        """Rows of the batch with their pixels: large images singly, small ones by size."""
        small: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
        for row, index in enumerate(indices.tolist()):
            if (image := self._cache.get(index)) is None and (image := self._read(index)) is None:
                continue
            if image.nbytes > SMALL_IMAGE_BYTES:
                yield [row], image[None]
            else:
                small[image.shape][row] = image
        for shape, group in small.items():
            yield list(group), np.concatenate(list(group.values())).reshape(-1, *shape)

    def _read(self, index: int) -> np.ndarray | None:
        try:
            image = self.dataset.pixels(index, self.decoding)
        except UnreadableImage as error:
            if not self.split.loader.skip_unreadable:
                raise UnreadableImage(
                    f"{error}\n`ppcomo check` lists all such files. Mend or remove them, or set "
                    "skip_unreadable=true in DataLoader.Train.loader and DataLoader.Eval.loader."
                ) from None
            self.skipped[index] = str(error)
            return None
        with self._cache_lock:
            if image.nbytes <= min(SMALL_IMAGE_BYTES, self._cache_room):
                self._cache[index] = image
                self._cache_room -= image.nbytes
        return image
