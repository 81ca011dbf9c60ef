"""About how long jobs will take on this machine."""

import logging
import math
import multiprocessing
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.backends import create_backend
from ppcomo.config import Config
from ppcomo.experiments.plan import Job
from ppcomo.experiments.published import DATASETS, cost_of
from ppcomo.utils import user_code
from ppcomo.utils.settings import validate

log = logging.getLogger(__name__)
PROBE_SECONDS = 0.25
OVERHEAD = 1.1
"""Evaluating and saving, on top of training."""
START_SECONDS = 5


def estimate_seconds(jobs: Sequence[Job], *, may_probe: bool = True) -> list[float | None]:
    """What is left of each job, scaled by GFLOPs from the nearest network whose speed is known.

    Speeds come from the jobs' own finished epochs; before there are any, from a few timed steps.
    """
    flops = [cost.flops if (cost := cost_of(job.config)) else 0 for job in jobs]
    speeds = {
        work: run.images_per_second
        for job, work in zip(jobs, flops, strict=True)
        if work and (run := job.run()) and run.metrics
    }
    if may_probe and not speeds and any(flops):
        by_work = {work: job.config for job, work in zip(jobs, flops, strict=True) if work}
        speeds = probe({work: by_work[work] for work in (min(by_work), max(by_work))})
    return [_seconds(job, work, speeds) for job, work in zip(jobs, flops, strict=True)]


def _seconds(job: Job, flops: int, speeds: dict[int, float]) -> float | None:
    if not (epochs := job.epochs_left()):
        return 0
    images = job.data.training_images
    if images is None and job.dataset in DATASETS:
        limit = job.config.split("Train").dataset.limit
        images = limit or DATASETS[job.dataset].training_images
    if not (flops and speeds and images):
        return None
    nearest = min(speeds, key=lambda known: abs(math.log(known / flops)))
    return START_SECONDS + OVERHEAD * epochs * images / speeds[nearest] * flops / nearest


def probe(configs: dict[int, Config]) -> dict[int, float]:
    """Images a second, timed in another process so that this one never holds the GPU."""
    log.info("Timing a few steps, to estimate the rest")
    trees = [config.to_tree() for config in configs.values()]
    try:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, _prepare, (user_code.imported,)) as pool:
            return dict(zip(configs, pool.map(_time_steps, trees), strict=True))
    except Exception as error:  # Whatever it is, the run that meets it will report it.
        log.warning("No estimate of the time: %s", error)
        return {}


def _prepare(imports: list[Path]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    process.tune()
    for path in imports:
        user_code.import_file(path)


def _time_steps(tree: dict[str, Any]) -> float:
    classes = tree["Arch"]["class_num"] or 100
    config = validate(Config, tree).updated({"Arch.class_num": classes, "Global.to_static": False})
    backend = create_backend(config)
    backend.start_training()
    full = config.split("Train").sampler.batch_size
    size = min(8, full)
    while True:  # Large networks are timed on part of a batch.
        shape = (size, *config.Global.image_shape[1:], 3)
        images = np.random.default_rng(0).standard_normal(shape, np.float32).transpose(0, 3, 1, 2)
        targets = np.full((size, classes), 1 / classes, np.float32)
        for _ in range(2):  # The first step of a size prepares its kernels.
            start = time.perf_counter()
            backend.to_numpy(backend.step(images, targets, lr=0.0, seed=0))
            seconds = time.perf_counter() - start
        if size == full or seconds > PROBE_SECONDS:
            return size / seconds
        size = min(4 * size, full)


def in_words(seconds: float) -> str:
    for unit, length in {"days": 86400, "h": 3600, "min": 60}.items():
        if (count := seconds / length) >= 2:
            return f"{count:,.{1 if count < 10 and unit != 'min' else 0}f} {unit}"
    return f"{seconds:.0f} s"
