"""Every command, from start to exit, and every public function: seconds"""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import yaml

from ppcomo.benchmark.concept_set import write_concept_set
from ppcomo.benchmark.samples import write_list
from ppcomo.benchmark.timing import Request
from ppcomo.data.transform import default_transforms
from ppcomo.deploy.predictor import Predictor
from ppcomo.models import build_model, load_weights, save_weights
from ppcomo.utils.errors import RunError
from ppcomo.utils.tables import markdown_table

log = logging.getLogger(__name__)
CLASSES = 100
Timings = Iterator[tuple[str, float, float | None]]
"""What was timed, our seconds, and the peer's if there is one."""


@dataclass(frozen=True)
class Job:
    """A network and photos of a kind that the kernels were not tuned on."""

    model: str
    width: int
    side: int
    photo: tuple[int, int]
    images: int
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, width {self.width}, {self.images} photos at {self.side} px"

    def config(self, folder: Path) -> dict[str, Any]:
        """In full, so that PaddleClas reads it too."""
        listed = write_list(folder / "photos", self.photo, ".jpg", self.images, self.images)

        def transforms(training: bool) -> list[dict[str, Any]]:
            *steps, _ = default_transforms(self.side, self.side, training=training)
            return [*steps, {"NormalizeImage": {"order": ""}}]

        def split(training: bool) -> dict[str, Any]:
            places = {"image_root": str(listed.parent), "cls_label_path": str(listed)}
            sampler = {"batch_size": self.batch, "shuffle": training, "drop_last": False}
            return {
                "dataset": {
                    "name": "ImageNetDataset",
                    **places,
                    "transform_ops": transforms(training),
                },
                "sampler": {"name": "DistributedBatchSampler", **sampler},
                "loader": {"num_workers": 0, "use_shared_memory": False},
            }

        loss, metric = [{"CELoss": {"weight": 1.0}}], [{"TopkAcc": {"topk": [1, 5]}}]
        return {
            "Global": {
                "epochs": 1,
                "image_shape": [3, self.side, self.side],
                "device": "cpu",
                "output_dir": "run",
                "save_inference_dir": "export",
                "save_interval": 10,
                "eval_during_train": True,
                "eval_interval": 1,
                "print_batch_step": 50,
                "pretrained_model": None,
                "checkpoints": None,
                "use_visualdl": False,
            },
            "Arch": {"name": self.model, "class_num": CLASSES, "width": self.width},
            "Loss": {"Train": loss, "Eval": loss},
            "Metric": {"Train": metric, "Eval": metric},
            "Optimizer": {
                "name": "Momentum",
                "momentum": 0.9,
                "lr": {"name": "Cosine", "learning_rate": 0.001},
            },
            "DataLoader": {"Train": split(True), "Eval": split(False)},
            "Infer": {
                "infer_imgs": str(listed.parent),
                "batch_size": self.batch,
                "transforms": [*transforms(False), {"ToCHWImage": None}],
                "PostProcess": {"name": "Topk", "topk": 5},
            },
        }


JOBS = (
    Job("VGG16_COMO", 24, 80, (120, 90), 40, 10),
    Job("SE_ResNet50_COMO", 64, 144, (640, 480), 120, 24),
)


def run(request: Request) -> str:
    rows: dict[str, list[str]] = {}
    for job in JOBS:
        with TemporaryDirectory() as scratch:
            for timings in (_commands, _functions):
                for name, ours, theirs in timings(job, Path(scratch)):
                    log.info("%s: %s took %.2f s", job.model, name, ours)
                    rows.setdefault(name, []).extend(
                        [f"{ours:.2f}", f"{theirs:.2f}" if theirs else ""]
                    )
    header = [title for job in JOBS for title in (str(job), "its peer")]
    table = markdown_table(["", *header], [[name, *cells] for name, cells in rows.items()])
    return f"{table}\n\nThe commands' peer is the PaddleClas checkout in PADDLECLAS_SRC, if any."


def _seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def _commands(job: Job, folder: Path) -> Timings:
    def seconds(line: str, *more: str) -> float:
        def call() -> None:
            command = [sys.executable, "-m", "ppcomo", *line.split(), *more]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise RunError(f"ppcomo {line} failed: {done.stderr[-1000:]}")

        return _seconds(call)

    (folder / "job.yaml").write_text(yaml.safe_dump(job.config(folder)))
    (folder / "queue.yaml").write_text("runs: [configs: job.yaml]")
    write_concept_set(folder / "concepts", job.images)
    trained, source = (
        "-c job.yaml -o Global.pretrained_model=run/latest",
        os.getenv("PADDLECLAS_SRC"),
    )
    apart = ["-o", "Global.output_dir=theirs", "-o", "Global.save_inference_dir=theirs"]
    for name in ("train", "eval", "infer", "export_model"):
        arguments = "-c job.yaml" if name == "train" else trained
        ours, theirs = seconds(f"{name} {arguments}"), None
        if source:
            theirs = seconds("paddleclas", f"{source}/tools/{name}.py", *arguments.split(), *apart)
        yield name, ours, theirs
    lines = {
        "infer --export": "infer --export export photos",
        "export_model --format onnx": f"export_model {trained} --format onnx",
        "infer --export, of ONNX": "infer --export export photos",
        "convert_weights": "convert_weights -c job.yaml run/latest.pdparams weights.safetensors",
        "dissect": "dissect run --concepts concepts",
        "check": "check -c job.yaml",
        "summary": f"summary {job.model} --image-size {job.side} -o Arch.width={job.width}",
        "summary of every network": f"summary --image-size {job.side} -o Arch.width={job.width}",
        "reproduce --dry-run": "reproduce queue.yaml --dry-run",
        "report": "report run",
    }
    for name, line in lines.items():
        yield name, seconds(line), None


def _functions(job: Job, folder: Path) -> Timings:
    """Each one's first call, once Paddle is imported. The peers are Paddle's own functions."""
    import paddle

    options: dict[str, Any] = {"class_num": CLASSES, "image_size": job.side, "width": job.width}
    model, plain = (
        build_model(name, **options) for name in (job.model, job.model.removesuffix("_COMO"))
    )
    ours, theirs = str(folder / "ours.pdparams"), str(folder / "theirs.pdparams")
    photos = sorted((folder / "photos").glob("*.jpg"))
    yield "build_model", _seconds(lambda: build_model(job.model, **options)), None
    yield (
        "save_weights",
        _seconds(lambda: save_weights(model, ours)),
        _seconds(lambda: paddle.save(model.state_dict(), theirs)),
    )
    yield (
        "load_weights",
        _seconds(lambda: load_weights(model, ours)),
        _seconds(lambda: model.set_state_dict(paddle.load(theirs))),
    )
    from ppcomo.arch.expansion import expand

    yield "expand", _seconds(lambda: expand(plain, image_size=job.side)), None
    yield "Predictor", _seconds(lambda: Predictor(folder / "export")), None
    predictor = Predictor(folder / "export")
    yield "Predictor.predict", _seconds(lambda: predictor.predict(photos)), None
