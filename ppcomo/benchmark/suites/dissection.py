"""Dissection: ms an image with 1,200 concepts, and peak memory for one and ten times the images"""

import logging
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import RLock
from time import perf_counter
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo import process
from ppcomo.backends import create_backend
from ppcomo.benchmark.concept_set import write_concept_set
from ppcomo.benchmark.contest import Tick, compete
from ppcomo.benchmark.timing import Request, interleave
from ppcomo.config import Config, load_config
from ppcomo.dissect.broden import Broden
from ppcomo.dissect.findings import dissect
from ppcomo.dissect.scoring import score_maps
from ppcomo.dissect.subject import Subject
from ppcomo.models.loading import save_weights
from ppcomo.utils.tables import markdown_table

IMAGES = 100


def run(request: Request) -> str:
    header = ["model", "pixels", "units", "active an image", "one forward pass", "scoring", "ratio"]
    header += [f"{repeats * IMAGES} images" for repeats in (1, 10)]
    with TemporaryDirectory() as scratch:
        sets = [write_concept_set(Path(scratch, str(times)), IMAGES, times) for times in (1, 10)]
        configs = [
            _config(model, size, request, scratch)
            for model, size in product(request.models or ["ResNet18"], request.sizes or [224])
        ]
        peaks = [[_peak(config, concepts) for concepts in sets] for config in configs]
        rows = [
            [config.Arch.name, config.image_size, *_times(config, sets[0], request), *its_peaks]
            for config, its_peaks in zip(configs, peaks, strict=True)
        ]
    return markdown_table(header, rows)


def _config(model: str, size: int, request: Request, folder: str) -> Config:
    settings = [
        f"Arch={{name: {model}, class_num: 1000}}",
        f"Global.image_shape=[3, {size}, {size}]",
        f"Global.output_dir={folder}",
    ]
    return load_config("base/paper", [*settings, *request.overrides])


def _subject(config: Config) -> Subject:
    """Untrained, unless the overrides name weights."""
    if not config.Global.pretrained_model:
        save_weights(create_backend(config).model, path := config.output_dir / "new.pdparams")
        config = config.updated({"Global.pretrained_model": str(path)})
    return Subject(config.Arch.name, config)


def _peak(config: Config, concepts: Path) -> str:
    contender = partial(_dissect_once, config.to_tree(), concepts)
    result = compete({"": contender}, Request(rounds=1, seconds=0)).get("")
    return f"{result.peak_bytes / 1e9:.2f} GB" if result else "out of memory"


def _dissect_once(tree: dict[str, Any], concepts: Path, tick: Tick) -> None:
    process.tune()
    logging.disable(logging.INFO)
    tqdm.set_lock(RLock())  # Its usual one would be leaked when this process is killed.
    dissect([_subject(Config.model_validate(tree))], Broden.read(concepts))
    while True:
        tick(1)


def _times(config: Config, concepts: Path, request: Request) -> list[object]:
    """Scoring is all but the network: thresholds, top images, reading masks, and overlaps."""
    probe, broden = _subject(config).open(), Broden.read(concepts)
    batches = list(probe.batches(broden.images, range(IMAGES), "Reading"))

    def forward() -> list[np.ndarray]:
        return list(map(probe.forward, batches))

    def milliseconds(work: Any) -> float:
        start = perf_counter()
        work()
        return (perf_counter() - start) * 1000 / IMAGES

    maps = np.concatenate(forward())
    scoring = partial(score_maps, broden, probe.layer.units, maps[0, 0].size, maps, maps)
    active = (maps.max(axis=(2, 3)) > scoring().thresholds).sum(axis=1).mean()
    turns = {"forward": partial(milliseconds, forward), "scoring": partial(milliseconds, scoring)}
    times = interleave(turns, request.rounds)
    ratio = times["scoring"].median / times["forward"].median
    return [probe.layer.units, f"{active:.0f}", *times.values(), f"{ratio:.2f}"]
