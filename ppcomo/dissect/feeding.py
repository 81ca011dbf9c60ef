"""The images that a network is shown, and how they are made to suit it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ppcomo.config import Config
from ppcomo.data.images import Decoding, read_image
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import Transform, apply_transforms
from ppcomo.deploy.inference import images_at, prediction_transforms
from ppcomo.engine.trained import as_trained, scored_images
from ppcomo.utils.errors import UserError
from ppcomo.utils.prefetch import prefetch_map

WORKERS = 2
MAX_SIDE = 1024


@dataclass(frozen=True)
class Images:
    name: str
    count: int
    read: Callable[[int], np.ndarray]
    caption: Callable[[int], str]

    @classmethod
    def at(cls, places: Sequence[str], config: Config) -> "Images":
        """Files, folders or lists, as `ppcomo infer` takes them."""
        files = [file for place in places for file in images_at(place)]
        name = Path(places[0]).expanduser().resolve().stem if len(places) == 1 else "images"
        decoding = Decoding(as_trained(config)[0].Global.pixel_levels)
        return cls(name, len(files), lambda n: read_image(files[n], decoding), files.__getitem__)

    @classmethod
    def for_evaluation(cls, config: Config) -> "Images":
        config, file = as_trained(config)
        source, dataset = config.split("Eval").dataset, scored_images(config, file)
        names = dataset.class_names

        def caption(index: int) -> str:
            label = dataset.labels[index]
            return f"{names[label] if names else f'class {label}'}, image {index}"

        read = partial(dataset.pixels, decoding=Decoding(config.Global.pixel_levels))
        return cls(source.name, len(dataset), read, caption)

    def spread(self, most: int) -> list[int]:
        """All the images, or `most` of them at even steps."""
        count = min(most, self.count)
        return [step * self.count // count for step in range(count)]


@dataclass(frozen=True)
class Feeder:
    """Resizes the whole image: a crop would move the maps away from the masks."""

    height: int
    width: int
    transforms: list[Transform]

    @classmethod
    def of(cls, config: Config, side: int | None = None) -> "Feeder":
        if side and side > MAX_SIDE:
            raise UserError(f"the size should be at most {MAX_SIDE} pixels, not {side}")
        height, width = (
            (side, side) if side else (config.Global.eval_shape or config.Global.image_shape)[1:]
        )
        return cls(height, width, list(filter(_keeps_size, prediction_transforms(config))))

    def describe(self) -> str:
        steps = "".join(f", then {transform.name}" for transform in self.transforms)
        size = f"{self.width} x {self.height} pixels"
        return f"resized whole, with no crop, to {size} (bilinear, antialiased){steps}"

    def batches(self, images: Images, indices: Sequence[int], size: int) -> Iterator[np.ndarray]:
        """float32 NCHW, in the order of `indices`."""

        def make(start: int) -> np.ndarray:
            chosen = np.array(indices[start : start + size])
            pixels = np.stack([self._resized(images.read(index)) for index in chosen.tolist()])
            batch = apply_transforms(self.transforms, pixels, BatchRng.of(0, 0, chosen))
            return np.ascontiguousarray(batch).transpose(0, 3, 1, 2)

        return prefetch_map(make, range(0, len(indices), size), WORKERS)

    def _resized(self, image: np.ndarray) -> np.ndarray:
        size = self.width, self.height
        return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def _keeps_size(transform: Transform) -> bool:
    """Tried on a size that no network has, so that the user's own transforms are judged too."""
    blank = np.zeros((1, 1031, 1033, 3), np.uint8)
    return transform(blank, BatchRng.of(0, 0, np.arange(1))).shape == blank.shape
