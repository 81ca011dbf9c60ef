"""What a run of format 1 knew of its data: its config, and a fingerprint of the files' names."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo.config import Config, stored_config
from ppcomo.data.classes import folders_in_order, with_classes
from ppcomo.data.identity import Inventory, identified
from ppcomo.data.images import SUFFIXES
from ppcomo.data.source import Dataset
from ppcomo.data.splits import Splitter
from ppcomo.data.transform import default_transforms
from ppcomo.utils.errors import UserError
from ppcomo.weights.record import Preprocessing

log = logging.getLogger(__name__)
_REDRAWN = "WARNING: Images were added, removed or relabelled since the run was saved\n"
"""What its log said as the held-out images were drawn anew."""


def inventory(
    progress: dict[str, Any], config: Config, class_names: list[str] | None, folder: Path
) -> Inventory:
    """A checkpoint's own; or for format 1, its draw by position made again."""
    if "inventory" in progress:
        return Inventory(**progress["inventory"])
    try:
        then = stored_config(progress["config"])
    except UserError:  # It names parts of the user's, which only a held-out score needs.
        if any(it and it.dataset.holdout for _, it in config.DataLoader):
            raise
        return Inventory()
    source, found = then.split("Train").dataset, None
    log_file = folder / "train.log"
    redrawn = log_file.exists() and _REDRAWN in log_file.read_text("utf-8", "replace")
    for place in (then, config):  # The images may have been moved.
        if (pool := _pool(place, source.mode, class_names)) is None:
            continue
        train = pool.sample(slice(source.holdout, None)).limited(source.limit)
        if train.fingerprint() == progress["data"][0] and not (redrawn and source.holdout):
            held_out = _set(pool.sample(slice(source.holdout or 0)))
            return Inventory(pool.identities, _set(train), held_out, folders_in_order(pool))
        holds_out = any(
            it and it.dataset.holdout for _, it in [*then.DataLoader, *config.DataLoader]
        )
        found = found or (pool if place is then or holds_out else None)
    if found and source.holdout:
        log.warning(
            "The run in %s drew its held-out images by position, and its images have changed "
            "since, so any of them may have been trained on",
            folder,
        )
    if found:
        return Inventory(found.identities, _set(found), folders=folders_in_order(found))
    return Inventory()


def preprocessing(tree: dict[str, Any]) -> Preprocessing:
    """From its config, which may name models or data sets that aren't imported now."""
    shape, split = tree["Global"]["image_shape"], tree["DataLoader"]["Eval"]
    listed = split["dataset"]["transform_ops"] if split else tree["Infer"]["transforms"]
    usual = default_transforms(*shape[1:], training=False, preset="crop_and_flip")
    return Preprocessing(
        image_shape=shape, preset="crop_and_flip", transforms=listed or usual, pixel_levels=None
    )


def _pool(config: Config, mode: str | None, class_names: list[str] | None) -> Dataset | None:
    """The training images, as far as format 1 found them."""
    if not (split := config.DataLoader.Train or config.DataLoader.Eval):
        return None
    source = split.dataset.model_copy(update={"download": False})
    try:
        found = Splitter(config.data_settings(), class_names=class_names).find(source, train=True)
        pool = with_classes(source.read_split(found, mode or "train"), class_names)
    except UserError:
        return None
    if source.name == "ImageFolder":
        pool = pool.without(
            np.array([not str(it).lower().endswith(SUFFIXES) for it in pool.images])
        )
    return identified(pool, "train", source.place(config.Global.data_dir), Inventory())


def _set(dataset: Dataset) -> np.ndarray:
    return np.unique(dataset.hashes)
