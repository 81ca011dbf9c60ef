"""The suite that serves an export, with `Predictor` and with each runtime set up by its manual."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

from ppcomo.benchmark.samples import CLASSES
from ppcomo.benchmark.timing import BenchmarkOptions, interleave, seconds_per_call
from ppcomo.config import Config
from ppcomo.deploy.folder import Export, Manifest
from ppcomo.deploy.predictor import Predictor
from ppcomo.deploy.runtimes import onnxruntime, openvino, require_extra
from ppcomo.models import build_model
from ppcomo.process import thread_count
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)
Work = Callable[[], object]
PEERS = ("onnxruntime", "openvino")
NETWORKS = [("ResNet18_COMO", 32), ("ResNet50_COMO", 224)]
BASELINE = "Paddle Inference with oneDNN, fp32"
REST = 0.25
"""Seconds before a turn, for the last contender's threads to stop spinning."""


def serving(options: BenchmarkOptions) -> str:
    """Serving: images/s from preprocessed batches, and the ratio to Paddle Inference in fp32"""
    options.check_peers(PEERS)
    require_extra("onnx", "openvino", *(options.peers or PEERS))
    os.environ.setdefault("GLOG_minloglevel", "2")
    name, size = NETWORKS[0]
    networks = options.networks([name], size) if options.models or options.sizes else NETWORKS
    columns = {}
    for name, size in networks:
        config = options.config(name, size, CLASSES)
        model = build_model(**config.model_options() | {"backend": "paddle"})
        with TemporaryDirectory() as folder:
            export = partial(_export, model, config, Path(folder))
            for batch in options.batches or [1, 64]:
                log.info("Timing %s at %d pixels, batch %d", name, size, batch)
                contenders = _contenders(export, _images(config, batch), options)
                columns[f"{name}, {size} px, batch {batch}"] = _time(contenders, batch, options)
    names = next(iter(columns.values()))
    rows = [[name, *(column[name] for column in columns.values())] for name in names]
    return markdown_table(["", *columns], rows)


def _time(
    contenders: Iterator[tuple[str, Work]], batch: int, options: BenchmarkOptions
) -> dict[str, str]:
    def turn(work: Work) -> float:
        time.sleep(min(REST, options.seconds))
        return batch / seconds_per_call(work, options.seconds)

    turns = {}
    for name, work in contenders:
        work()
        turns[name] = partial(turn, work)
    rates = interleave(turns, options.rounds)
    return {name: f"{it} ({it.median / rates[BASELINE].median:.2f}x)" for name, it in rates.items()}


def _images(config: Config, count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((count, *config.Global.image_shape), np.float32)


def _export(model: Any, config: Config, root: Path, model_format: Any, precision: Any) -> Path:
    """The folder of that form of the model, which is written when it is first asked for."""
    from ppcomo.deploy.exporting import reduce_precision, write_model

    if not (folder := root / f"{model_format}_{precision}").exists():
        folder.mkdir()
        manifest = Manifest(
            network=config.Arch.name,
            format=model_format,
            precision=precision,
            image_shape=config.Global.image_shape,
            class_num=config.Arch.class_num or CLASSES,
            transforms=[],
        )
        write_model(model, manifest, folder)
        reduce_precision(manifest, folder, [_images(config, 2)])
    return folder


def _contenders(
    export: Callable[[str, str], Path], images: np.ndarray, options: BenchmarkOptions
) -> Iterator[tuple[str, Work]]:
    peers = options.peers or PEERS
    yield BASELINE, _paddle_inference(export("paddle", "fp32"), images)
    for precision in options.precisions or ["fp32", "bf16", "int8"]:
        served = Predictor(export("onnx", precision))
        if served.precision != precision:
            continue
        yield f"Predictor, ONNX, {precision}", partial(served.run, images)
        if precision != "int8":
            served = Predictor(export("paddle", precision))
            yield f"Predictor, Paddle, {precision}", partial(served.run, images)
        if "openvino" in peers:
            yield f"OpenVINO, {precision}", _openvino(export("onnx", precision), images, precision)
        if "onnxruntime" in peers and precision != "bf16":
            work = _onnx_runtime(export("onnx", "fp32"), images, precision)
            yield f"ONNX Runtime, {precision}", work


def _paddle_inference(folder: Path, images: np.ndarray) -> Work:
    from paddle import inference

    config = inference.Config(*map(str, Export.open(folder).models[0]))
    config.disable_glog_info()
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(thread_count())
    predictor = inference.create_predictor(config)

    def work() -> np.ndarray:
        predictor.get_input_handle("x").copy_from_cpu(images)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return work


def _openvino(folder: Path, images: np.ndarray, precision: str) -> Work:
    """Compiled for this very batch size, which is its fastest for one caller."""
    core = openvino().Core()
    model = core.read_model(folder / "inference.onnx")
    model.reshape(list(images.shape))
    hint = "bf16" if precision == "bf16" else "f32"
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": thread_count()}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(images, share_inputs=True)[0]


def _onnx_runtime(folder: Path, images: np.ndarray, precision: str) -> Work:
    """For int8 it gets its own quantiser, whose models suit it better than ours."""
    library, source = onnxruntime(), folder / "inference.onnx"
    path = folder.with_name("onnxruntime_int8.onnx") if precision == "int8" else source
    if not path.exists():
        from onnxruntime.quantization import QuantType, quantize_static

        reader = SimpleNamespace(get_next=partial(next, iter([{"x": images[:1]}]), None))
        quantize_static(source, path, reader, per_channel=True, activation_type=QuantType.QUInt8)
    settings = library.SessionOptions()
    settings.intra_op_num_threads = thread_count()
    session = library.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": images})[0]
