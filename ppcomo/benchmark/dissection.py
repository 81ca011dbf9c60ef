"""The suite that dissects a network on a made-up concept set."""

import logging
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo import process
from ppcomo.backends import create_backend
from ppcomo.benchmark import timing
from ppcomo.benchmark.samples import write_concept_set
from ppcomo.config import Config
from ppcomo.dissect.broden import Broden
from ppcomo.dissect.dissection import dissect
from ppcomo.dissect.probe import Target
from ppcomo.dissect.scoring import score_maps
from ppcomo.models import save_weights
from ppcomo.utils.tables import markdown_table

IMAGES = 100


def dissection(options: timing.BenchmarkOptions) -> str:
    """
    Dissection: ms an image with 1,200 concepts, and peak memory for one and ten times the images
    """
    header = ["model", "pixels", "units", "active an image", "one forward pass", "scoring", "ratio"]
    header += [f"{repeats * IMAGES} images" for repeats in (1, 10)]
    rows = []
    with TemporaryDirectory() as folder:
        sets = [write_concept_set(Path(folder, str(n)), IMAGES, repeats=n) for n in (1, 10)]
        for model, size in options.networks(["ResNet18"], 224):
            config = options.config(model, size, 1000, f"Global.output_dir={folder}")
            peaks = [_peak(config.to_tree(), concepts) for concepts in sets]
            times = _times(config, sets[0], options.rounds)
            rows.append([config.Arch.name, config.image_size, *times, *peaks])
    return markdown_table(header, rows)


def _target(config: Config) -> Target:
    """Untrained, unless the overrides name weights."""
    if not config.Global.pretrained_model:
        save_weights(create_backend(config).model, path := config.output_dir / "new.pdparams")
        config = config.updated({"Global.pretrained_model": str(path)})
    return Target(config.Arch.name, config)


def _peak(tree: dict[str, Any], concepts: Path) -> str:
    loops = {"": partial(_dissect_once, tree, concepts)}
    result = timing.interleave_processes(loops, timing.BenchmarkOptions(rounds=1, seconds=0)).get(
        ""
    )
    return f"{result.peak_bytes / 1e9:.2f} GB" if result else "out of memory"


def _dissect_once(tree: dict[str, Any], concepts: Path, after_step: timing.AfterStep) -> None:
    process.tune()
    logging.disable(logging.INFO)
    tqdm.set_lock(RLock())  # Its usual one would be leaked when this process is killed.
    dissect([_target(Config.model_validate(tree))], Broden.read(concepts))
    while True:
        after_step(1)


def _times(config: Config, concepts: Path, rounds: int) -> list[object]:
    """Scoring is all but the network: thresholds, top images, reading masks, and overlaps."""
    probe, broden = _target(config).open(), Broden.read(concepts)
    batches = list(probe.batches(broden.images, range(IMAGES), "Reading"))

    def forward() -> list[np.ndarray]:
        return list(map(probe.forward, batches))

    maps = np.concatenate(forward())
    scoring = partial(score_maps, broden, probe.layer.units, maps[0, 0].size, maps, maps)
    active = (maps.max(axis=(2, 3)) > scoring().thresholds).sum(axis=1).mean()
    turns = {
        "forward": lambda: timing.seconds_per_call(forward) * 1000 / IMAGES,
        "scoring": lambda: timing.seconds_per_call(scoring) * 1000 / IMAGES,
    }
    times = timing.interleave(turns, rounds)
    ratio = times["scoring"].median / times["forward"].median
    return [probe.layer.units, f"{active:.0f}", *times.values(), f"{ratio:.2f}"]
