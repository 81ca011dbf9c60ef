"""Finding what would stop a run or mislead its user, before it starts."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from tqdm import tqdm

from ppcomo.config import Config
from ppcomo.data.classes import class_count
from ppcomo.data.images import Decoding, UnreadableImage
from ppcomo.data.rng import BatchRng
from ppcomo.data.settings import Split
from ppcomo.data.source import Dataset
from ppcomo.data.splits import Splitter
from ppcomo.data.transform import apply_transforms
from ppcomo.data.transforms.pixels import decoding_for
from ppcomo.engine.inputs import config_for_dataset
from ppcomo.utils.errors import UserError
from ppcomo.utils.prefetch import prefetch_map

_CHUNK = 64


def find_problems(config: Config, splitter: Splitter) -> Iterator[str]:
    """What would stop a run. What it would only warn of is left in `splitter.warnings`."""
    try:
        if config.DataLoader.Train:
            splits = splitter.for_training()
            datasets = {"train": splits.train, "val": splits.val, "test": splits.test}
        else:
            datasets = {"val": splitter.for_scoring()}
    except UserError as error:
        yield str(error)
        return
    for name, dataset in datasets.items():
        if dataset is None:
            continue
        try:
            if name == "train":
                config = config_for_dataset(dataset, config)
            class_count(dataset, config.Arch.class_num)
        except UserError as error:
            yield str(error)
        split = config.split("Train" if name == "train" else "Eval")
        decoding = decoding_for(split.dataset.transform_ops or (), config.Global.pixel_levels)
        starts = range(0, len(dataset), _CHUNK)
        check = partial(_check_chunk, dataset, split, decoding)
        chunks = prefetch_map(check, starts, split.loader.num_workers)
        for problems in tqdm(chunks, name, len(starts), leave=False, disable=None):
            yield from problems


def _check_chunk(dataset: Dataset, split: Split, decoding: Decoding, start: int) -> list[str]:
    problems = []
    # Images in memory have one size, so the first speaks for all.
    count = len(dataset) if isinstance(dataset.images, list) else 1
    for index in range(start, min(start + _CHUNK, count)):
        try:
            pixels, rng = dataset.pixels(index, decoding), BatchRng.of(0, 0, np.array([index]))
            apply_transforms(split.dataset.transform_ops or (), pixels[None], rng)
        except UnreadableImage as error:
            problems.append(str(error))
        except UserError as error:
            problems.append(f"{dataset.locate(index)}: {error}")
    return problems
