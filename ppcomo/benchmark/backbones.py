"""The suites that train any Paddle network, beside its twin in PyTorch."""

import importlib
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import yaml

from ppcomo import models, plugin, process
from ppcomo.benchmark.commands import timed_lines, write_job
from ppcomo.benchmark.networks import Case, compare, pytorch_loop
from ppcomo.benchmark.samples import CLASSES, write_list
from ppcomo.benchmark.timing import AfterStep, BenchmarkOptions, Measurement, interleave_processes
from ppcomo.graph.nodes import Graph
from ppcomo.utils.errors import UserError
from ppcomo.utils.tables import markdown_table

MODELS = ("PPLCNet_x1_0", "MobileNetV3_large_x1_0", "ResNet18_vd", "ResNet50_vd", "PPHGNet_tiny")
SHAPES = 1, 100, 200
STEPS = 32
"""In an epoch of PaddleClas's engine, as in its quick start."""
IMAGENET_RECIPE = (
    "Global.eval_during_train=False",
    "Loss.Train.0.CELoss.epsilon=0.1",
    "Optimizer.regularizer={'name': 'L2', 'coeff': 0.00003}",
    "DataLoader.Train.loader={'num_workers': 4, 'use_shared_memory': True}",
)
"""What PaddleClas's configs for these networks have, and `write_job`'s lacks."""


def accelerate(options: BenchmarkOptions) -> str:
    """`ppcomo.accelerate` in a plain script: training images a second, and peak memory"""
    options.check_peers(["torch"])
    loops = {"ppcomo": plain_script, "PyTorch": pytorch}
    return compare(options, loops, (MODELS, 224, 32), lambda it: _write_graph(it, _build(it)))


def shapes(options: BenchmarkOptions) -> str:
    """`ppcomo.accelerate` on images of changing sizes: peak memory, by the number of shapes"""
    options.check_peers(["torch"])
    rows, brief = [], replace(options, rounds=1, seconds=0)
    for (model, size), batch in product(options.networks(MODELS[:3], 224), options.batches or [8]):
        row: list[Any] = [model, size, batch]
        for loop, count in product((plain_script, pytorch), SHAPES):
            with TemporaryDirectory() as folder:
                case = Case(model, "fp32", size, batch, options, folder, shapes=count)
                _write_graph(case, _build(case))
                [result] = interleave_processes(
                    {"": partial(_every_shape, loop, case)}, brief
                ).values()
            row.append(f"{result.peak_bytes / 1e9:.2f} GB")
        rows.append(row)
    titles = (f"{name}: {count}" for name, count in product(("ppcomo", "PyTorch"), SHAPES))
    return markdown_table(["model", "pixels", "batch", *titles], rows)


def _every_shape(loop: Callable, case: Case, after_step: AfterStep) -> None:
    """The first turn lasts until the last shape."""
    steps = iter(range(1, case.shapes))
    loop(case, lambda images: None if next(steps, None) else after_step(images))


def plain_script(case: Case, after_step: AfterStep) -> None:
    process.quieten()
    import paddle

    from ppcomo.onednn import acceleration

    dtype = {"fp32": "float32", "bf16": "bfloat16"}[case.precision]
    model = acceleration.accelerate(_build(case), dtype=dtype)
    decay = paddle.regularizer.L2Decay(5e-4)
    optimizer = paddle.optimizer.Momentum(1e-4, 0.9, model.parameters(), weight_decay=decay)
    labels = paddle.randint(0, CLASSES, [case.batch])
    for images in case.batches(lambda *size: paddle.randn([case.batch, 3, *size])):
        outputs = model(images)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        first, *others = (paddle.nn.functional.cross_entropy(it, labels) for it in outputs)
        sum(others, first).backward()
        optimizer.step()
        optimizer.clear_grad()
        after_step(case.batch)


def pytorch(case: Case, after_step: AfterStep) -> None:
    def build() -> Any:
        from ppcomo.benchmark.torch_twin import TorchTwin

        with Path(case.folder, "graph").open("rb") as file:
            return TorchTwin(pickle.load(file))

    pytorch_loop(build, case, after_step)


def portable_graph(model: Any, images: np.ndarray, *, training: bool) -> Graph:
    """With arrays for tensors, so that a process without Paddle can read it."""
    import paddle

    from ppcomo.graph.tracing import trace

    def set_mode(*_: Any) -> None:
        for layer in model.sublayers(include_self=True):
            layer.training = training

    hook = model.register_forward_pre_hook(set_mode)  # `trace` itself sets evaluation mode.
    graph = trace(model, paddle.to_tensor(images))
    hook.remove()
    values = {k: it if isinstance(it, float) else it.numpy() for k, it in graph.values.items()}
    return Graph(graph.nodes, values, graph.outputs)


def _write_graph(case: Case, model: Any) -> None:
    images = np.zeros((2, 3, case.size, case.size), np.float32)
    with Path(case.folder, "graph").open("wb") as file:
        pickle.dump(portable_graph(model, images, training=True), file)


def _build(case: Case) -> Any:
    """Ours, or else that of `paddle.vision.models`, or else PaddleClas's."""
    from paddle.vision import models as vision

    if case.model in models.list_models():
        return models.build_model(case.model, image_size=case.size, **_arch(case))
    if case.model.islower() and case.model in vision.__all__:
        arch = _arch(case)
        return getattr(vision, case.model)(num_classes=arch.pop("class_num"), **arch)
    return _build_in_paddleclas(case)


def _build_in_paddleclas(case: Case) -> Any:
    if source := os.getenv("PADDLECLAS_SRC"):
        sys.path.append(source)
    plugin.register("ppcls" if source else "paddleclas")
    arch = importlib.import_module("ppcls.arch" if source else "paddleclas.ppcls.arch")
    arch.logger.init_logger(log_level="ERROR")
    if not callable(getattr(arch, case.model, None)):
        raise UserError(f"{case.model} is not a network of ours, paddle.vision or PaddleClas")
    settings = {"image_shape": [3, case.size, case.size]}
    return arch.build_model({"Global": settings, "Arch": {"name": case.model, **_arch(case)}})


def _arch(case: Case) -> dict[str, Any]:
    pairs = (it.partition("=") for it in case.options.overrides if it.startswith("Arch."))
    given = {key.removeprefix("Arch."): yaml.safe_load(value) for key, _, value in pairs}
    return {"class_num": CLASSES} | given


def paddleclas(options: BenchmarkOptions) -> str:
    """PaddleClas's tools/train.py: images a second, loading included, and seconds in all"""
    options.check_peers(["torch", "paddle"])
    if not (source := os.getenv("PADDLECLAS_SRC")):
        raise UserError("set PADDLECLAS_SRC to a checkout of PaddleClas")
    if set(options.precisions) - {"fp32"}:
        raise UserError("the paddleclas suite trains in fp32")
    script, rows = str(Path(source, "tools/train.py").resolve()), []
    peers = options.peers or ["torch", "paddle"]
    for model, size in options.networks(MODELS[:2], 224):
        for batch in options.batches or [32]:
            with TemporaryDirectory() as folder:
                case = Case(model, "fp32", size, batch, options, folder)
                _write_graph(case, _build_in_paddleclas(case))
                write_list(Path(folder, "photos"), (500, 375), ".jpg", batch, STEPS * batch)
                write_job(Path(folder), {"name": model}, size, STEPS * batch, batch)
                ours, seconds = _train(case, "-m", "ppcomo", "paddleclas", script)
                row = [model, size, batch, ours, f"{seconds:.1f}"]
                if "torch" in peers:
                    [peer] = interleave_processes({"": partial(pytorch, case)}, options).values()
                    row += [peer, f"{ours.median / peer.median:.2f}"]
                if "paddle" in peers:
                    stock = ["-m", "ppcomo", "paddleclas", "--no-accelerate"]
                    rate, seconds = _train(case, *stock * model.endswith("_COMO"), script)
                    row += [rate, f"{seconds:.1f}"]
            rows.append(row)
    header = ["model", "pixels", "batch", "ppcomo paddleclas", "seconds"]
    header += ["PyTorch's bare loop", "ratio"] * ("torch" in peers)
    header += ["PaddleClas alone", "seconds"] * ("paddle" in peers)
    note = f"A command trains {options.rounds + 1} epochs of {STEPS} steps on 500 x 375 JPEG files."
    return f"{markdown_table(header, rows)}\n\n{note} Its rate leaves out the first epoch."


def _train(case: Case, *command: str) -> tuple[Measurement, float]:
    """Whole epochs are timed, because within one the loader's workers run ahead of the steps."""
    overrides = *IMAGENET_RECIPE, f"Global.epochs={case.options.rounds + 1}"
    command += "-c", "job.yaml", *(f"-o{it}" for it in (*overrides, *case.options.overrides))
    rates, start = Measurement(), None
    for seconds, line in timed_lines(*command, cwd=Path(case.folder)):
        if "Already save model" in line:
            start = seconds
        elif start and "[Train]" in line and "[Avg]" in line:
            rates.rounds.append(STEPS * case.batch / (seconds - start))
    return rates, seconds
