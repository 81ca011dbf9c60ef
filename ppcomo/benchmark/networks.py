"""The suites that train or evaluate a network, in ppcomo and in its peers."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle, product, starmap
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ppcomo import process
from ppcomo.benchmark.samples import CLASSES
from ppcomo.benchmark.timing import AfterStep, BenchmarkOptions, Measurement, interleave_processes
from ppcomo.config import Config
from ppcomo.data.source import SOURCES, Dataset, Source
from ppcomo.models import build_model
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import is_installed
from ppcomo.utils.tables import markdown_table


class Noise(Source):
    """More random images than a benchmark can use up, overlapping in one small buffer."""

    side: int

    def read(self, request: object) -> Dataset:
        count, side, random = 500_000, self.side, np.random.default_rng(0)
        pixels = random.integers(256, size=3 * (count + side * side), dtype=np.uint8)
        shape, strides = (count, side, side, 3), (3, 3 * side, 3, 1)
        images = np.lib.stride_tricks.as_strided(pixels, shape, strides)
        return Dataset(images, random.integers(CLASSES, size=count))


@dataclass(frozen=True)
class Case:
    """A row of the table."""

    model: str
    precision: str
    size: int
    batch: int
    options: BenchmarkOptions
    folder: str
    training: bool = True
    shapes: int = 1

    def batches(self, make: Callable[[int, int], Any]) -> Iterator[Any]:
        """Images of each height and width in turn, the largest first. A single batch is kept."""
        sizes = [(self.size - it // 20, self.size - it % 20) for it in range(self.shapes)]
        return starmap(lru_cache(1)(make), cycle(sizes))

    def config(self, *settings: str) -> Config:
        SOURCES.register(Noise)  # Only in the contender's own process.
        dataset = f"{{name: Noise, side: {self.size}}}"
        split = f"{{dataset: {dataset}, sampler: {{batch_size: {self.batch}}}}}"
        settings += (
            f"Global.output_dir={Path(self.folder, str(os.getpid()))}",
            *("Global.eval_during_train=false", "Global.use_visualdl=false", "Global.device=cpu"),
            *(f"AMP.{key}={self.precision == 'bf16'}" for key in ("use_amp", "use_fp16_test")),
            *(f"DataLoader.{name}={split}" for name in ("Train", "Eval")),
        )
        return self.options.config(self.model, self.size, CLASSES, *settings)


def ours(case: Case, after_step: AfterStep, *, stock: bool = False) -> None:
    """What `ppcomo train` and `ppcomo eval` run, the input pipeline and the metrics included."""
    from ppcomo.backends import create_backend
    from ppcomo.engine.evaluation import evaluate
    from ppcomo.engine.inputs import evaluation_batches
    from ppcomo.engine.trainer import train

    process.quieten() if stock else process.tune()
    config = case.config(f"Global.tuned_kernels={not stock}")
    if case.training:
        train(config, after_step=after_step)
    else:
        dataset = config.split("Eval").dataset.load(Path(), train=False)
        batches, predict = evaluation_batches(config, dataset), create_backend(config).predict
        evaluate(predict, batches, config, lambda batch, _: after_step(len(batch)))


def without_como(case: Case, after_step: AfterStep) -> None:
    ours(replace(case, model=case.model.removesuffix("_COMO")), after_step)


def pytorch(case: Case, after_step: AfterStep) -> None:
    options = case.config().model_options() | {"backend": "torch"}
    pytorch_loop(partial(build_model, **options), case, after_step)


def pytorch_loop(build: Callable[[], Any], case: Case, after_step: AfterStep) -> None:
    """PyTorch at its best: channels-last, fused SGD, every core, our allocator, a ready batch."""
    process.keep_freed_memory()
    import torch

    torch.set_num_threads(process.thread_count())
    model = build()
    model.to(memory_format=torch.channels_last).train(case.training)
    batches = case.batches(lambda *size: torch.randn(case.batch, *size, 3).permute(0, 3, 1, 2))
    labels = torch.randint(CLASSES, [case.batch])
    optimizer = torch.optim.SGD(
        model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=True
    )
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=case.precision == "bf16")
    if not case.training:
        with torch.no_grad(), autocast:  # Entered once, so that it keeps the weights it has cast.
            for images in batches:
                model(images)
                after_step(case.batch)
    for images in batches:
        with autocast:
            outputs = model(images)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            first, *others = (torch.nn.functional.cross_entropy(it, labels) for it in outputs)
        sum(others, first).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(case.batch)


PEERS: dict[str, tuple[str, str, Any]] = {
    "torch": ("PyTorch", "torch", pytorch),
    "torch-malloc": ("PyTorch", "torch", pytorch),
    "paddle": ("stock Paddle", "paddle", partial(ours, stock=True)),
    "plain": ("ppcomo without COMO", "paddle", without_como),
}
"""By its name in `--peers`: a peer's title, the package that it needs, and its loop."""
DEFAULT_PEERS = ("torch", "paddle")
STOCK = PEERS["paddle"][0]
"""It runs as under PaddleClas: on one thread, and only in fp32."""


def training(options: BenchmarkOptions) -> str:
    """Training: images a second, and peak memory"""
    return _compare_with_peers(options, training=True)


def evaluation(options: BenchmarkOptions) -> str:
    """Evaluation: images a second, and peak memory"""
    return _compare_with_peers(options, training=False)


def _compare_with_peers(options: BenchmarkOptions, *, training: bool) -> str:
    options.check_peers(PEERS)
    chosen = map(PEERS.__getitem__, options.peers or DEFAULT_PEERS)
    peers = {title: loop for title, package, loop in chosen if is_installed(package)}
    defaults = ["ResNet18_COMO"], 32, 128
    return compare(options, {"ppcomo": ours} | peers, defaults, training=training)


def compare(
    options: BenchmarkOptions,
    contenders: Mapping[str, Callable[[Case, AfterStep], None]],
    defaults: tuple[Sequence[str], int, int],
    prepare: Callable[[Case], None] = lambda case: None,
    *,
    training: bool = True,
) -> str:
    """The table of ppcomo, which comes first, and its peers. `defaults`: models, pixels, batch."""
    if "int8" in options.precisions:
        raise UserError("int8 is for the serving suite; networks train in fp32 or bf16")
    _, *peers = contenders
    rows, ratios = [], defaultdict(list)
    for precision, (model, size), batch in product(
        options.precisions or ["fp32"],
        options.networks(*defaults[:2]),
        options.batches or defaults[2:],
    ):
        with TemporaryDirectory() as folder:
            case = Case(model, precision, size, batch, options, folder, training)
            prepare(case)
            loops = {title: partial(it, case) for title, it in contenders.items()}
            if precision != "fp32":
                loops.pop(STOCK, None)
            results = interleave_processes(loops, options, one_thread=[STOCK])
        apart = "" if all(result.took_turns for result in results.values()) else " †"
        row = [model + apart, precision, size, batch, _cell(results.get("ppcomo"))]
        for peer in peers:
            row += [_cell(results.get(peer)) if peer in loops else "", ""]
            if {"ppcomo", peer} <= results.keys():
                ratio = results["ppcomo"].median / results[peer].median
                ratios[f"{peer} in {precision}"].append(ratio)
                row[-1] = f"{ratio:.2f}"
        rows.append(row)
    header = ["model", "precision", "pixels", "batch", "ppcomo"]
    header += [title for peer in peers for title in (peer, "ratio")]
    notes = [
        f"- Against {peer}: geometric mean {geometric_mean(seen):.2f}, least {min(seen):.2f}"
        for peer, seen in ratios.items()
    ]
    if any("†" in str(row[0]) for row in rows):
        notes.append("- † Timed one after another, for want of memory")
    return "\n".join([markdown_table(header, rows, left=2), "", *notes])


def _cell(result: Measurement | None) -> str:
    return f"{result}, {result.peak_bytes / 1e9:.2f} GB" if result else "out of memory"
