"""The data that a config names, checked against its network."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppcomo.config import Config
from ppcomo.data.batches import Batches
from ppcomo.data.classes import class_count
from ppcomo.data.identity import Inventory, content_fingerprint
from ppcomo.data.images import Levels, UnreadableImage, fit_levels, is_deep, read_samples
from ppcomo.data.source import Dataset
from ppcomo.data.splits import Splits, Splitter
from ppcomo.loss import Loss
from ppcomo.utils.distributed import SINGLE_PROCESS, ProcessGroup
from ppcomo.utils.errors import UserError
from ppcomo.weights.record import Record

log = logging.getLogger(__name__)
LEVELS_FROM_IMAGES = 200


def evaluation_batches(
    config: Config, dataset: Dataset, group: ProcessGroup = SINGLE_PROCESS
) -> Batches:
    count, levels = class_count(dataset, config.Arch.class_num), config.Global.pixel_levels
    return Batches(dataset, config.split("Eval"), count, training=False, group=group, levels=levels)


def config_for_dataset(dataset: Dataset, config: Config, *, new_run: bool = True) -> Config:
    """The config with what it leaves to the training images: classes, and deep images' scale."""
    facts: dict[str, object] = {"Arch.class_num": class_count(dataset, config.Arch.class_num)}
    if levels := config.Global.pixel_levels:
        warn_of_clipping(dataset, levels)
    elif new_run and (levels := fit_levels(_deep_images(dataset, LEVELS_FROM_IMAGES))):
        facts["Global.pixel_levels"] = list(levels)
    if levels:
        log.info("Images of more than 8 bits are scaled from %g to %g", levels[0], levels[-1])
    return config.updated(facts)


def warn_of_clipping(dataset: Dataset, levels: Levels | None) -> None:
    images = _deep_images(dataset, LEVELS_FROM_IMAGES // 10) if levels else ()
    shares = [np.mean((it < levels[0]) | (it > levels[-1])) for it in images if levels]
    if levels and shares and (share := np.mean(shares)) > 0.1:
        log.warning(
            "%.0f%% of these images' values are outside the network's scale, %g to %g, and are "
            "clipped (Global.pixel_levels)",
            *(100 * share, levels[0], levels[-1]),
        )


def _deep_images(dataset: Dataset, among: int) -> Iterator[np.ndarray]:
    sample = dataset.limited(among).images
    for path in filter(is_deep, sample if isinstance(sample, list) else ()):
        with suppress(UnreadableImage):  # The data loader reports it.
            yield read_samples(path)


@dataclass(frozen=True)
class TrainingInputs:
    config: Config
    """With all that was left to the data filled in."""
    group: ProcessGroup
    loss: Loss
    splits: Splits
    train: Batches
    eval: Batches | None

    @classmethod
    def of(
        cls,
        config: Config,
        group: ProcessGroup = SINGLE_PROCESS,
        past: Inventory | None = None,
        resumed: Record | None = None,
    ) -> "TrainingInputs":
        settings = config.Global
        if settings.early_stop_patience and not settings.eval_during_train:
            raise UserError("Global.early_stop_patience needs Global.eval_during_train")
        splitter = Splitter(
            config.data_settings(), past or Inventory(), resumed.class_names if resumed else None
        )
        splits = splitter.for_training(resumed=resumed is not None)
        config = config_for_dataset(splits.train, config, new_run=resumed is None)
        count = class_count(splits.train, config.Arch.class_num)
        train = Batches(
            splits.train,
            config.split("Train"),
            count,
            training=True,
            seed=settings.seed,
            batches_per_step=settings.update_freq,
            group=group,
            levels=config.Global.pixel_levels,
        )
        if splits.test:
            class_count(splits.test, count)
        loss = config.Loss.Train[0].for_labels(splits.train.labels, count)
        monitored = (
            evaluation_batches(config, splits.monitored, group) if splits.monitored else None
        )
        return cls(config, group, loss, splits, train, monitored)


@dataclass(frozen=True)
class Fingerprints:
    """Of the training images, and of those that are scored after each epoch."""

    data: list[int]
    """Of their names and labels."""
    pictures: list[int] | None
    """Of their content and labels. Format 1 has none."""

    @classmethod
    def of(cls, splits: Splits) -> "Fingerprints":
        datasets = [it for it in (splits.train, splits.monitored) if it]
        return cls([it.fingerprint() for it in datasets], list(map(content_fingerprint, datasets)))

    @classmethod
    def stored_in(cls, progress: dict[str, Any]) -> "Fingerprints":
        return cls(progress["data"], progress.get("pictures"))

    def agree(self, other: "Fingerprints", part: slice = slice(None)) -> bool:
        if self.pictures and other.pictures:
            return self.pictures[part] == other.pictures[part]
        return self.data[part] == other.data[part]


def report_skipped(batches: Batches) -> None:
    """Say what the pass just made left out."""
    shares = batches.group.all_gather(lambda: batches.skipped)
    if skipped := {index: why for share in shares for index, why in share.items()}:
        log.warning("Skipped %d unreadable images; first: %s", len(skipped), skipped[min(skipped)])
        if len(skipped) == len(batches.dataset):
            raise UserError("none of the images can be read; `ppcomo check` says why")
        batches.skipped.clear()
