"""What a run of format 1 was trained on. It stored only a fingerprint of its files' names."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.config import Config, stored_config
from ppcomo.data.classes import with_classes
from ppcomo.data.identity import Inventory, identified, identities, pictures
from ppcomo.data.images import SUFFIXES
from ppcomo.data.source import Dataset
from ppcomo.data.splits import Splitter
from ppcomo.errors import UserError

log = logging.getLogger(__name__)
_REDRAWN = "WARNING: Images were added, removed or relabelled since the run was saved\n"
"""What its log said as the held-out images were drawn anew."""


def inventory(
    progress: dict[str, Any], config: Config, class_names: list[str] | None, folder: Path
) -> Inventory:
    """Its draw by position is made again, which is right if the images are as they were."""
    then = stored_config(progress["config"]).split("Train").dataset
    source = (config.DataLoader.Train or config.split("Eval")).dataset
    holds_out = any(it and it.dataset.holdout for _, it in config.DataLoader)
    try:
        found = Splitter(config, class_names=class_names).find(source, train=True)
        pool = with_classes(source.read_part(found, then.mode or "train"), class_names)
    except UserError:
        if holds_out:
            raise
        return Inventory()
    if then.name == "ImageFolder":
        pool = pool.without(
            np.array([not str(it).lower().endswith(SUFFIXES) for it in pool.images])
        )
    pool = identified(pool, "train", source.place(config.Global.data_dir), Inventory())
    train = pool.sample(slice(then.holdout, None)).limited(then.limit)
    history = folder / "train.log"
    redrawn = history.exists() and _REDRAWN in history.read_text("utf-8", "replace")
    if train.fingerprint() == progress["data"][0] and not (redrawn and then.holdout):
        return Inventory(identities(pool), _set(train), _set(pool.sample(slice(then.holdout or 0))))
    if holds_out:
        log.warning(
            "The run in %s drew its held-out images by position, and its images have changed "
            "since, so any of them may have been trained on",
            folder,
        )
        return Inventory(identities(pool), _set(pool))
    return Inventory()


def _set(dataset: Dataset) -> np.ndarray:
    return np.unique(pictures(dataset))
