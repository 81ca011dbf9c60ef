"""The input pipeline: training images a second"""

import copy
import logging
import os
import sys
import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.benchmark.contest import Contender, Tick, compete
from ppcomo.benchmark.samples import write_cifar100, write_list
from ppcomo.benchmark.timing import Request
from ppcomo.data.batches import Batches
from ppcomo.data.settings import Split
from ppcomo.utils.tables import markdown_table

BATCH = 128
FLIP_AND_NORMALIZE = [{"RandFlipImage": {}}, {"NormalizeImage": {"order": ""}}]
SMALL = [{"Pad_paddle_vision": {"padding": 4}}, {"RandCropImageV2": {"size": 32}}]
LARGE = [{"DecodeImage": {}}, {"RandCropImage": {"size": 224}}]


def ours(dataset: dict[str, Any], workers: int, tick: Tick) -> None:
    process.tune()
    split = Split.model_validate({"dataset": dataset, "loader": {"num_workers": workers}})
    batches = Batches(split.dataset.load(Path(), train=True), split, 100, training=True)
    for epoch in count():
        images = sum(map(len, batches.epoch(epoch)))
        tick(images)


def paddleclas(dataset: dict[str, Any], source: str, tick: Tick) -> None:
    """What one of its loader's workers does, without the cost of passing batches on."""
    process.quieten()
    sys.path.insert(0, source)
    from ppcls import data, utils

    utils.logger.init_logger(log_level=logging.ERROR)
    settings = copy.deepcopy(dataset)
    if settings["name"] == "ImageNetDataset" and SMALL[0] in settings["transform_ops"]:
        # Its padding and cropping take Pillow's images.
        settings["transform_ops"].insert(0, {"DecodeImage": {"backend": "pil", "to_np": False}})
    images = getattr(data, settings.pop("name"))(**settings)
    random = np.random.default_rng(0)
    while True:
        np.stack([images[index][0] for index in random.integers(len(images), size=BATCH)])
        tick(BATCH)


def _datasets(folder: Path) -> dict[str, dict[str, Any]]:
    def listed(path: Path, geometry: list[Any]) -> dict[str, Any]:
        places = {"image_root": str(path.parent), "cls_label_path": str(path)}
        return {"name": "ImageNetDataset", **places, "transform_ops": geometry + FLIP_AND_NORMALIZE}

    cifar = {"name": "Cifar100", "data_file": str(write_cifar100(folder, 50_000))}
    return {
        "CIFAR-100's layout": cifar | {"transform_ops": SMALL + FLIP_AND_NORMALIZE},
        "32-pixel PNG files, after the first epoch": listed(
            write_list(folder / "small", (32, 32), ".png", 256, 10_240), SMALL
        ),
        "500 x 375 JPEG files, to 224 pixels": listed(
            write_list(folder / "large", (500, 375), ".jpg", 32, 1024), LARGE
        ),
    }


def run(request: Request) -> str:
    source, threads, rows = os.environ.get("PADDLECLAS_SRC"), process.thread_count(), []
    with tempfile.TemporaryDirectory() as folder:
        for title, dataset in _datasets(Path(folder)).items():
            contenders: dict[str, Contender] = {
                "one": partial(ours, dataset, 0),
                "all": partial(ours, dataset, threads),
            }
            if source:
                contenders["peer"] = partial(paddleclas, dataset, source)
            rates = {name: it.rate for name, it in compete(contenders, request).items()}
            ratio = f"{rates['one'].median / rates['peer'].median:.1f}" if "peer" in rates else ""
            rows.append([title, rates["one"], rates.get("peer", "not run"), ratio, rates["all"]])
    header = ["data", "ppcomo, one core", "PaddleClas, one core", "ratio", f"{threads} workers"]
    hint = "" if source else "\n\nTo time PaddleClas too, set PADDLECLAS_SRC to a checkout of it."
    return markdown_table(header, rows) + hint
