"""Serving: images/s from preprocessed batches, and the ratio to Paddle Inference in fp32"""

import logging
import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ppcomo.benchmark import serving_peers as peers
from ppcomo.benchmark.timing import Request, interleave, rate
from ppcomo.config import Config
from ppcomo.config.layers import apply_overrides
from ppcomo.deploy.folder import Export, Manifest
from ppcomo.deploy.predictor import Predictor
from ppcomo.deploy.runtimes import require_extra
from ppcomo.models import build_model
from ppcomo.process import thread_count
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.settings import validate
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)

PEERS = ("onnxruntime", "openvino")
NETWORKS = [("ResNet18_COMO", 32), ("ResNet50_COMO", 224)]
_BASELINE = "Paddle Inference with oneDNN, fp32"
_REST = 0.25
"""Seconds before a turn, for the last contender's threads to stop spinning."""


def run(request: Request) -> str:
    for peer in request.peers:
        if peer not in PEERS:
            raise UserError(f"{peer} is not a peer in serving. {suggest(peer, PEERS)}")
    require_extra("onnx", "openvino", *(request.peers or PEERS))
    thread_count()  # Before Paddle is imported.
    os.environ.setdefault("GLOG_minloglevel", "2")
    columns: dict[str, dict[str, str]] = {}
    for name, size in _networks(request):
        with TemporaryDirectory() as scratch:
            exports = _Exports(name, size, request, Path(scratch))
            for batch in request.batches or [1, 64]:
                log.info("Timing %s at %d pixels, batch %d", name, size, batch)
                columns[f"{name}, {size} px, batch {batch}"] = _time(exports, batch, request)
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    return markdown_table(["", *columns], rows)


def _networks(request: Request) -> list[tuple[str, int]]:
    if not request.models and not request.sizes:
        return NETWORKS
    return list(product(request.models or [NETWORKS[0][0]], request.sizes or [NETWORKS[0][1]]))


class _Exports:
    """One untrained network, exported in each form when that is first asked for."""

    def __init__(self, name: str, size: int, request: Request, scratch: Path) -> None:
        tree = {
            "Arch": {"name": name, "class_num": 100},
            "Global": {"image_shape": [3, size, size]},
        }
        apply_overrides(tree, request.overrides)
        self._config = validate(Config, tree)
        self._model = build_model(**self._config.model_options() | {"backend": "paddle"})
        self._scratch = scratch

    def images(self, count: int) -> np.ndarray:
        shape = count, *self._config.Global.image_shape
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def folder(self, model_format: Any, precision: Any) -> Path:
        from ppcomo.deploy.exporting import reduce_precision, write_model

        if not (folder := self._scratch / f"{model_format}_{precision}").exists():
            folder.mkdir()
            manifest = Manifest(
                network=self._config.Arch.name,
                format=model_format,
                precision=precision,
                image_shape=self._config.Global.image_shape,
                class_num=self._config.Arch.class_num or 100,
                transforms=[],
            )
            write_model(self._model, manifest, folder)
            reduce_precision(manifest, folder, [self.images(2)])
        return folder

    def files(self, model_format: str, precision: str = "fp32") -> list[Path]:
        return Export.open(self.folder(model_format, precision)).models[0]

    def for_onnx_runtime(self, precision: str) -> Path:
        [source], target = self.files("onnx"), self._scratch / "onnxruntime_int8.onnx"
        if precision == "int8" and not target.exists():
            peers.quantise_for_onnx_runtime(source, target, self.images(1))
        return target if precision == "int8" else source


def _contenders(
    exports: _Exports, images: np.ndarray, request: Request
) -> Iterator[tuple[str, peers.Work]]:
    threads, wanted = thread_count(), request.peers or PEERS
    yield _BASELINE, peers.paddle_inference(exports.files("paddle"), images, threads)
    for precision in request.precisions or ["fp32", "bf16", "int8"]:
        served = Predictor(exports.folder("onnx", precision))
        if served.precision != precision:
            continue
        yield f"Predictor, ONNX, {precision}", partial(served.run, images)
        if precision != "int8":
            served = Predictor(exports.folder("paddle", precision))
            yield f"Predictor, Paddle, {precision}", partial(served.run, images)
        if "openvino" in wanted:
            [path] = exports.files("onnx", precision)
            yield f"OpenVINO, {precision}", peers.open_vino(path, images, threads, precision)
        if "onnxruntime" in wanted and precision != "bf16":
            path = exports.for_onnx_runtime(precision)
            yield f"ONNX Runtime, {precision}", peers.onnx_runtime(path, images, threads)


def _time(exports: _Exports, batch: int, request: Request) -> dict[str, str]:
    def turn(work: peers.Work) -> float:
        time.sleep(min(_REST, request.seconds))
        return rate(work, batch, request.seconds)

    turns = {}
    for name, work in _contenders(exports, exports.images(batch), request):
        work()
        turns[name] = partial(turn, work)
    figures = interleave(turns, request.rounds)
    baseline = figures[_BASELINE].median
    return {name: f"{it} ({it.median / baseline:.2f}x)" for name, it in figures.items()}
