"""The suites that time whole commands, and the public functions."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from string import Template
from subprocess import STDOUT
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

from ppcomo.benchmark.samples import CLASSES, write_concept_set, write_list
from ppcomo.benchmark.timing import BenchmarkOptions, interleave, seconds_per_call, start_python
from ppcomo.models import build_model, load_weights, save_weights
from ppcomo.utils.errors import RunError
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)
Timings = Iterator[tuple[str, float, float | None]]
"""What was timed, our seconds, and the peer's if there is one."""


class Workload(NamedTuple):
    """A network and photos of a kind that the kernels were not tuned on."""

    model: str
    width: int
    side: int
    photo: tuple[int, int]
    images: int
    batch: int


WORKLOADS = (
    Workload("VGG16_COMO", 24, 80, (120, 90), 40, 10),
    Workload("SE_ResNet50_COMO", 64, 144, (640, 480), 120, 24),
)
CONFIG = Template("""
Global: {epochs: 1, image_shape: [3, $side, $side], device: cpu, output_dir: run,
  save_inference_dir: export, save_interval: 10, eval_during_train: true, eval_interval: 1,
  print_batch_step: 50, pretrained_model: null, checkpoints: null, use_visualdl: false}
Arch: $arch
Loss: {Train: [CELoss: {weight: 1.0}], Eval: [CELoss: {weight: 1.0}]}
Metric: {Train: [TopkAcc: {topk: [1, 5]}], Eval: [TopkAcc: {topk: [1, 5]}]}
Optimizer: {name: Momentum, momentum: 0.9, lr: {name: Cosine, learning_rate: 0.001}}
DataLoader:
  Train:
    dataset:
      <<: &photos {name: ImageNetDataset, image_root: photos, cls_label_path: photos/$images.txt}
      transform_ops:
        - &decode {DecodeImage: {}}
        - RandCropImage: {size: $side}
        - RandFlipImage: {}
        - &normalize {NormalizeImage: {order: ""}}
    sampler: {name: DistributedBatchSampler, batch_size: $batch, shuffle: true, drop_last: false}
    loader: {num_workers: 0, use_shared_memory: false}
  Eval:
    dataset:
      <<: *photos
      transform_ops:
        - *decode
        - &resize {ResizeImage: {resize_short: $resize}}
        - &crop {CropImage: {size: $side}}
        - *normalize
    sampler: {name: DistributedBatchSampler, batch_size: $batch, shuffle: false, drop_last: false}
    loader: {num_workers: 0, use_shared_memory: false}
Infer:
  infer_imgs: photos
  batch_size: $batch
  transforms: [*decode, *resize, *crop, *normalize, ToCHWImage: null]
  PostProcess: {name: Topk, topk: 5}
""")
"""In full, and with PaddleClas's own transforms, so that it reads this too."""


def write_job(folder: Path, arch: dict[str, Any], side: int, images: int, batch: int) -> None:
    """job.yaml, for the list that `write_list` has put in photos/."""
    sizes = {"side": side, "resize": round(side * 256 / 224), "images": images, "batch": batch}
    config = CONFIG.substitute(sizes, arch=json.dumps(arch | {"class_num": CLASSES}))
    (folder / "job.yaml").write_text(config)


def startup(options: BenchmarkOptions) -> str:
    """Start-up: seconds until the answer, or the first step's log line"""

    def seconds(sign: str, *arguments: str) -> float:
        with TemporaryDirectory() as run:
            return _time_command("train", *arguments, f"-oGlobal.output_dir={run}", until=sign)

    turns = {
        "--help": partial(seconds, "usage:", "--help"),
        "a config error": partial(seconds, "error:", "-c", "VGG11", "-oArch.x=1"),
    }
    with TemporaryDirectory() as folder:
        for lines in (130_000, 1_300_000):
            dataset = write_list(Path(folder), (32, 32), ".png", 128, lines)
            arguments = ["-c", "cifar100_small", "-oGlobal.eval_during_train=false"]
            arguments += [f"-oDataLoader.Train.dataset.{key}={it}" for key, it in dataset.items()]
            title = f"a narrow network on a list of {lines:,} images"
            turns[title] = partial(seconds, "[Train]", *arguments)
        return markdown_table(["command", "seconds"], [*interleave(turns, options.rounds).items()])


def commands(options: BenchmarkOptions) -> str:
    """Every command, from start to exit, and every public function: seconds"""
    header = [""]
    cells: dict[str, list[str]] = defaultdict(list)
    for work in WORKLOADS:
        title = f"{work.model}, width {work.width}, {work.images} photos at {work.side} px"
        header += [title, "its peer"]
        with TemporaryDirectory() as folder:
            for timings in (_commands, _functions):
                for name, ours, theirs in timings(work, Path(folder)):
                    log.info("%s: %s took %.2f s", work.model, name, ours)
                    cells[name] += [f"{ours:.2f}", f"{theirs:.2f}" if theirs else ""]
    table = markdown_table(header, [[name, *its] for name, its in cells.items()])
    return f"{table}\n\nThe commands' peer is the PaddleClas checkout in PADDLECLAS_SRC, if any."


def timed_lines(*arguments: str, cwd: Path | None = None) -> Iterator[tuple[float, str]]:
    """Each line that `python ARGUMENT...` prints, and the seconds so far. An empty one ends it."""
    output, start = "", perf_counter()
    with start_python(*arguments, cwd=cwd, stderr=STDOUT, text=True) as child:
        for line in child.stdout:
            yield perf_counter() - start, line
            output += line
        if child.wait():
            raise RunError(f"python {' '.join(arguments)} failed: {output[-1000:]}")
        yield perf_counter() - start, ""


def _time_command(*arguments: str, cwd: Path | None = None, until: str | None = None) -> float:
    """Seconds until `ppcomo ARGUMENT...` exits or, with `until`, prints that."""
    for seconds, line in timed_lines("-m", "ppcomo", *arguments, cwd=cwd):
        if until in line if until else not line:
            return seconds
    raise RunError(f"ppcomo {' '.join(arguments)} never printed {until}")


def _commands(work: Workload, folder: Path) -> Timings:
    write_list(folder / "photos", work.photo, ".jpg", work.images, work.images)
    arch = {"name": work.model, "width": work.width}
    write_job(folder, arch, work.side, work.images, work.batch)
    (folder / "queue.yaml").write_text("runs: [configs: job.yaml]")
    write_concept_set(folder / "concepts", work.images)
    seconds, source = partial(_time_command, cwd=folder), os.getenv("PADDLECLAS_SRC")
    trained = "-c job.yaml -o Global.pretrained_model=run/latest"
    apart = ["-o", "Global.output_dir=theirs", "-o", "Global.save_inference_dir=theirs"]
    for name in ("train", "eval", "infer", "export_model"):
        arguments = ("-c job.yaml" if name == "train" else trained).split()
        theirs = "paddleclas", "--no-accelerate", f"{source}/tools/{name}.py", *arguments, *apart
        yield name, seconds(name, *arguments), seconds(*theirs) if source else None
    network = f"--image-size {work.side} -o Arch.width={work.width}"
    for name, line in {
        "infer --export": "infer --export export photos",
        "export_model --format onnx": f"export_model {trained} --format onnx",
        "infer --export, of ONNX": "infer --export export photos",
        "convert_weights": "convert_weights -c job.yaml run/latest.pdparams weights.safetensors",
        "dissect": "dissect run --concepts concepts",
        "check": "check -c job.yaml",
        "summary": f"summary {work.model} {network}",
        "summary of every network": f"summary {network}",
        "reproduce --dry-run": "reproduce queue.yaml --dry-run",
        "report": "report run",
    }.items():
        yield name, seconds(*line.split()), None


def _functions(work: Workload, folder: Path) -> Timings:
    """Each one's first call, once Paddle is imported. The peers are Paddle's own functions."""
    import paddle

    from ppcomo.deploy.predictor import Predictor
    from ppcomo.graph.expansion import expand

    build = partial(build_model, class_num=CLASSES, image_size=work.side, width=work.width)
    model, plain = build(work.model), build(work.model.removesuffix("_COMO"))
    file, theirs = str(folder / "ours.pdparams"), str(folder / "theirs.pdparams")
    peers = {
        "save_weights": lambda: paddle.save(model.state_dict(), theirs),
        "load_weights": lambda: model.set_state_dict(paddle.load(theirs)),
    }
    for name, call in {
        "build_model": partial(build, work.model),
        "save_weights": partial(save_weights, model, file),
        "load_weights": partial(load_weights, model, file),
        "expand": partial(expand, plain, image_size=work.side),
        "Predictor": partial(Predictor, folder / "export"),
    }.items():
        yield name, seconds_per_call(call), seconds_per_call(peers[name]) if name in peers else None
    predict, photos = Predictor(folder / "export").predict, sorted(folder.glob("photos/*.jpg"))
    yield "Predictor.predict", seconds_per_call(partial(predict, photos)), None
