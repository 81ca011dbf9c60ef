"""The contenders that train or evaluate a network, and the table of their results."""

import os
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.benchmark.contest import Contender, Result, Tick, compete
from ppcomo.benchmark.timing import Request
from ppcomo.config import Config, load_config
from ppcomo.data.source import SOURCES, Dataset, Source
from ppcomo.data.source import Request as DataRequest
from ppcomo.models import build_model
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.frameworks import is_installed
from ppcomo.utils.tables import markdown_table

CLASSES = 100


class Noise(Source):
    """More random images than a benchmark can use up, overlapping in one small buffer."""

    side: int

    def read(self, request: DataRequest) -> Dataset:
        count, side, random = 500_000, self.side, np.random.default_rng(0)
        pixels = random.integers(256, size=3 * (count + side * side), dtype=np.uint8)
        images = np.lib.stride_tricks.as_strided(
            pixels, (count, side, side, 3), (3, 3 * side, 3, 1)
        )
        return Dataset(images, random.integers(CLASSES, size=count))


@dataclass(frozen=True)
class Case:
    model: str
    size: int
    batch: int
    precision: str
    training: bool
    overrides: tuple[str, ...]
    folder: str

    def config(self, *overrides: str) -> Config:
        if Noise.__name__ not in SOURCES.entries:
            SOURCES.register(Noise)
        dataset = f"{{name: Noise, side: {self.size}}}"
        split = f"{{dataset: {dataset}, sampler: {{batch_size: {self.batch}}}}}"
        settings = [
            f"Arch={{name: {self.model}, class_num: {CLASSES}}}",
            f"Global.image_shape=[3, {self.size}, {self.size}]",
            f"Global.output_dir={Path(self.folder, str(os.getpid()))}",
            *("Global.eval_during_train=false", "Global.use_visualdl=false", "Global.device=cpu"),
            *(f"AMP.{key}={self.precision == 'bf16'}" for key in ("use_amp", "use_fp16_test")),
            *(f"DataLoader.{name}={split}" for name in ("Train", "Eval")),
        ]
        return load_config("base/paper", [*settings, *overrides, *self.overrides])


def ours(case: Case, tick: Tick, *, stock: bool = False) -> None:
    """What `ppcomo train` and `ppcomo eval` run, the input pipeline and the metrics included."""
    from ppcomo.backends import create_backend
    from ppcomo.engine.evaluation import evaluate
    from ppcomo.engine.inputs import evaluation_batches
    from ppcomo.engine.trainer import train

    if stock:
        os.environ["OMP_NUM_THREADS"] = "1"
    process.quieten() if stock else process.tune()
    config = case.config(f"Global.tuned_kernels={not stock}")
    if case.training:
        train(config, after_step=tick)
    else:
        dataset = config.split("Eval").dataset.load(Path(), train=False)
        batches, predict = evaluation_batches(config, dataset), create_backend(config).predict
        evaluate(predict, batches, config, lambda batch, _: tick(len(batch)))


def without_como(case: Case, tick: Tick) -> None:
    ours(replace(case, model=case.model.removesuffix("_COMO")), tick)


def pytorch(case: Case, tick: Tick, *, keep_memory: bool = False) -> None:
    """The loop that a PyTorch user would write, channels-last, on a batch that is ready."""
    if keep_memory:
        process.keep_freed_memory()
    import torch

    torch.set_num_threads(process.thread_count())
    model = build_model(**case.config().model_options() | {"backend": "torch"})
    model.to(memory_format=torch.channels_last).train(case.training)
    images = torch.randn(case.batch, case.size, case.size, 3).permute(0, 3, 1, 2)
    labels = torch.randint(CLASSES, [case.batch])
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=case.precision == "bf16")
    if not case.training:
        with torch.no_grad(), autocast:  # Entered once, so that it keeps the weights it has cast.
            while True:
                model(images)
                tick(case.batch)
    while True:
        with autocast:
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tick(case.batch)


PEERS: dict[str, tuple[str, str, Any]] = {
    "torch": ("PyTorch", "torch", pytorch),
    "torch-malloc": ("PyTorch, our allocator", "torch", partial(pytorch, keep_memory=True)),
    "paddle": ("stock Paddle", "paddle", partial(ours, stock=True)),
    "plain": ("ppcomo without COMO", "paddle", without_como),
}
"""By its name in `--peers`: a peer's title, the package that it needs, and its loop."""
USUAL_PEERS = ("torch", "torch-malloc", "paddle")


def compare(request: Request, *, training: bool) -> str:
    if unknown := sorted({*request.peers} - PEERS.keys()):
        raise UserError(f"{unknown[0]} is not a peer in this suite. {suggest(unknown[0], PEERS)}")
    if "int8" in request.precisions:
        raise UserError("int8 is for the serving suite; networks train in fp32 or bf16")
    peers = [name for name in request.peers or USUAL_PEERS if is_installed(PEERS[name][1])]
    rows = []
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for precision in request.precisions or ["fp32"]:
        for model, size, batch in request.cases():
            with tempfile.TemporaryDirectory() as folder:
                case = Case(model, size, batch, precision, training, (*request.overrides,), folder)
                contenders: dict[str, Contender] = {"ours": partial(ours, case)}
                for name in peers:
                    if name != "paddle" or precision == "fp32":
                        contenders[name] = partial(PEERS[name][2], case)
                results = compete(contenders, request)
            apart = "" if all(result.took_turns for result in results.values()) else " †"
            row = [model + apart, precision, size, batch, _cell(results.get("ours"))]
            for name in peers:
                row += [_cell(results.get(name)) if name in contenders else "", ""]
                if {"ours", name} <= results.keys():
                    ratio = results["ours"].rate.median / results[name].rate.median
                    ratios[name, precision].append(ratio)
                    row[-1] = f"{ratio:.2f}"
            rows.append(row)
    header = ["model", "precision", "pixels", "batch", "ppcomo"]
    header += [title for name in peers for title in (PEERS[name][0], "ratio")]
    notes = [
        f"- Against {PEERS[name][0]} in {precision}: geometric mean "
        f"{statistics.geometric_mean(seen):.2f}, least {min(seen):.2f}"
        for (name, precision), seen in ratios.items()
    ]
    if any("†" in str(row[0]) for row in rows):
        notes.append("- † Timed one after another, for want of memory")
    return "\n".join([markdown_table(header, rows, left=2), "", *notes])


def _cell(result: Result | None) -> str:
    return f"{result.rate}, {result.peak_bytes / 1e9:.2f} GB" if result else "out of memory"
