"""The images that a network is shown, from files, a data set or a concept set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ppcomo.config import Config
from ppcomo.data.images import Decoding, read_image
from ppcomo.deploy.inference import images_at
from ppcomo.engine.trained import as_trained, scored_images

WORKERS = 2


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
