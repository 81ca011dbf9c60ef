"""The table of what will run, and about how long it will take on this machine."""

import json
import logging
import math
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.backends import create_backend
from ppcomo.config import Config
from ppcomo.experiments.jobs import Job
from ppcomo.experiments.published import DATASETS
from ppcomo.experiments.variants import dataset, variant
from ppcomo.utils import user_code
from ppcomo.utils.settings import validate
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)
PROBE_SECONDS = 0.25
OVERHEAD = 1.1
"""Evaluating and saving, on top of training."""
START_SECONDS = 5
SHORT_LIMIT_SECONDS = 60
"""A shorter time limit has no room for timing steps first."""


def describe(jobs: Sequence[Job], time_limit: float) -> str:
    """A table of the jobs, and about how long the rest of them will take."""
    speeds, rows, seconds = _speeds(jobs, may_measure=time_limit >= SHORT_LIMIT_SECONDS), [], []
    for job in jobs:
        config, epochs, left = job.config, job.config.Global.epochs, job.epochs_left()
        seconds.append(needed := _seconds(job, left, speeds) if left else 0)
        eta = "?" if needed is None else _in_words(needed) if needed else "finished"
        names = [dataset(config), config.Arch.name, variant(config)]
        rows.append([*names, config.Global.seed, f"{epochs - left}/{epochs}", eta])
    table = markdown_table(["data", "model", "variant", "seed", "epochs", "time"], rows, left=3)
    unfinished = [job for job in jobs if not job.finished_run()]
    summary = f"{len(unfinished)} of {len(jobs)} runs to train"
    if total := sum(filter(None, seconds)):
        summary += f": {'more than' if None in seconds else 'about'} {_in_words(total)}"
    if missing := dict.fromkeys(dataset(job.config) for job in unfinished if job.data.missing):
        summary += f". Not at hand, and downloaded if possible: {', '.join(missing)}"
    return f"{table}\n\n{summary}."


def _speeds(jobs: Sequence[Job], *, may_measure: bool) -> dict[int, float]:
    """Images a second, by FLOPs: from the jobs' own epochs or, before any, a few timed steps."""
    runs = [(job.flops, job.run()) for job in jobs if job.flops]
    speeds = {flops: run.images_per_second for flops, run in runs if run and run.metrics}
    if speeds or not runs or not may_measure:
        return speeds
    configs = {job.flops: job.config for job in jobs if job.flops}
    return measure_speeds({flops: configs[flops] for flops in (min(configs), max(configs))})


def _seconds(job: Job, epochs: int, speeds: dict[int, float]) -> float | None:
    """Scaled by FLOPs from the nearest network whose speed is known."""
    images, flops = job.data.training_images, job.flops
    if images is None and (published := DATASETS.get(dataset(job.config))):
        images = job.config.split("Train").dataset.limit or published.training_images
    if not (flops and speeds and images):
        return None
    nearest = min(speeds, key=lambda known: abs(math.log(known / flops)))
    return START_SECONDS + OVERHEAD * epochs * images / speeds[nearest] * flops / nearest


def measure_speeds(configs: dict[int, Config]) -> dict[int, float]:
    """Images a second, timed in another process so that this one never holds the GPU."""
    log.info("Timing a few steps, to estimate the rest")
    work = pickle.dumps((user_code.imported, [config.to_tree() for config in configs.values()]))
    command, environment = [sys.executable, "-m", __name__], process.child_environment()
    done = subprocess.run(command, input=work, capture_output=True, env=environment)
    if done.returncode:  # Whatever it is, the run that meets it will report it.
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        log.warning("No estimate of the time: %s", cause.partition("Error: ")[2] or cause)
        return {}
    return dict(zip(configs, json.loads(done.stdout.splitlines()[-1]), strict=True))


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


def _in_words(seconds: float) -> str:
    for unit, length in {"days": 86400, "h": 3600, "min": 60}.items():
        if (count := seconds / length) >= 2:
            return f"{count:,.{1 if count < 10 and unit != 'min' else 0}f} {unit}"
    return f"{seconds:.0f} s"


if __name__ == "__main__":
    process.tune()
    imports, trees = pickle.load(sys.stdin.buffer)
    for path in imports:
        user_code.import_file(path)
    print("\n", json.dumps(list(map(_time_steps, trees))))
