"""Finding what would stop a run, before it starts."""

import logging
from collections.abc import Iterator
from functools import partial

import numpy as np
from tqdm import tqdm

from ppcomo.ahead import map_ahead
from ppcomo.config import Config
from ppcomo.config.schema import Split
from ppcomo.data.draws import Draws
from ppcomo.data.images import UnreadableImage
from ppcomo.data.source import Dataset
from ppcomo.data.transform import apply_transforms
from ppcomo.engine.inputs import class_count
from ppcomo.errors import UserError

log = logging.getLogger(__name__)
_CHUNK = 64


def find_problems(config: Config) -> Iterator[str]:
    class_names = None
    for name, split in config.DataLoader:
        if split is None:
            continue
        try:
            dataset = split.dataset.load(
                config.Global.data_dir, train=name == "Train", class_names=class_names
            )
        except UserError as error:
            yield str(error)
            continue
        class_names = dataset.class_names
        log.info("%s: %d images", name, len(dataset))
        try:
            config = config.updated({"Arch.class_num": class_count(config, dataset)})
        except UserError as error:
            yield str(error)
        starts = range(0, len(dataset), _CHUNK)
        chunks = map_ahead(partial(_check_chunk, dataset, split), starts, split.loader.num_workers)
        for problems in tqdm(chunks, name, len(starts), leave=False, disable=None):
            yield from problems


def _check_chunk(dataset: Dataset, split: Split, start: int) -> list[str]:
    problems = []
    # Images in memory have one size, so the first speaks for all.
    count = len(dataset) if isinstance(dataset.images, list) else 1
    for index in range(start, min(start + _CHUNK, count)):
        try:
            draws = Draws.of(0, 0, np.array([index]))
            apply_transforms(split.dataset.transform_ops or (), dataset.pixels(index)[None], draws)
        except UnreadableImage as error:
            problems.append(str(error))
        except UserError as error:
            problems.append(f"{dataset.locate(index)}: {error}")
    return problems
