"""The suite that reads and augments training images, in ppcomo and in PaddleClas."""

import logging
import os
import sys
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.benchmark.samples import CLASSES, write_cifar100, write_list
from ppcomo.benchmark.timing import AfterStep, BenchmarkOptions, interleave_processes
from ppcomo.data.batches import Batches
from ppcomo.data.settings import Split
from ppcomo.utils.tables import markdown_table

BATCH = 128
LAST_OPS: list[Any] = [{"RandFlipImage": {}}, {"NormalizeImage": {"order": ""}}]
SMALL_OPS = [{"Pad_paddle_vision": {"padding": 4}}, {"RandCropImageV2": {"size": 32}}, *LAST_OPS]
LARGE_OPS = [{"DecodeImage": {}}, {"RandCropImage": {"size": 224}}, *LAST_OPS]


def ours(dataset: dict[str, Any], workers: int, after_step: AfterStep) -> None:
    process.tune()
    split = Split.model_validate({"dataset": dataset, "loader": {"num_workers": workers}})
    batches = Batches(split.dataset.load(Path(), train=True), split, CLASSES, training=True)
    for epoch in count():
        after_step(sum(map(len, batches.epoch(epoch))))


def paddleclas(dataset: dict[str, Any], source: str, after_step: AfterStep) -> None:
    """What one of its loader's workers does, without the cost of passing batches on."""
    process.quieten()
    sys.path.insert(0, source)
    from ppcls import data, utils

    utils.logger.init_logger(log_level=logging.ERROR)
    if dataset["name"] == "ImageNetDataset" and dataset["transform_ops"] == SMALL_OPS:
        # Its padding and cropping take Pillow's images.
        dataset["transform_ops"].insert(0, {"DecodeImage": {"backend": "pil", "to_np": False}})
    images = getattr(data, dataset.pop("name"))(**dataset)
    random = np.random.default_rng(0)
    while True:
        np.stack([images[index][0] for index in random.integers(len(images), size=BATCH)])
        after_step(BATCH)


def input_pipeline(options: BenchmarkOptions) -> str:
    """The input pipeline: training images a second"""
    source, threads, rows = os.environ.get("PADDLECLAS_SRC"), process.thread_count(), []
    with TemporaryDirectory() as folder:
        cifar = write_cifar100(Path(folder, "cifar"), 50_000)
        pngs = write_list(Path(folder, "small"), (32, 32), ".png", 256, 10_240)
        jpegs = write_list(Path(folder, "large"), (500, 375), ".jpg", 32, 1024)
        for title, dataset, ops in [
            ("CIFAR-100's layout", cifar, SMALL_OPS),
            ("32-pixel PNG files, after the first epoch", pngs, SMALL_OPS),
            ("500 x 375 JPEG files, to 224 pixels", jpegs, LARGE_OPS),
        ]:
            dataset["transform_ops"] = ops
            loops = {"one": partial(ours, dataset, 0), "all": partial(ours, dataset, threads)}
            if source:
                loops["peer"] = partial(paddleclas, dataset, source)
            rates = interleave_processes(loops, options)
            ratio = f"{rates['one'].median / rates['peer'].median:.1f}" if "peer" in rates else ""
            rows.append([title, rates["one"], rates.get("peer", "not run"), ratio, rates["all"]])
    header = ["data", "ppcomo, one core", "PaddleClas, one core", "ratio", f"{threads} workers"]
    hint = "" if source else "\n\nTo time PaddleClas too, set PADDLECLAS_SRC to a checkout of it."
    return markdown_table(header, rows) + hint
