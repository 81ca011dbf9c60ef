"""Start-up: seconds until the answer, or the first step's log line"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

from ppcomo.benchmark.samples import write_list
from ppcomo.benchmark.timing import Request, interleave
from ppcomo.utils.errors import RunError
from ppcomo.utils.tables import markdown_table


def seconds_until(sign: str, *arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ppcomo", *arguments, "-o", f"Global.output_dir={folder}"]
        start = perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, **pipes) as child:  # type: ignore[call-overload]
            seen = any(sign in line for line in child.stdout)
            seconds = perf_counter() - start
            child.kill()
    if not seen:
        raise RunError(f"this command failed: {' '.join(command)}")
    return seconds


def run(request: Request) -> str:
    turns = {
        "--help": partial(seconds_until, "usage:", "train", "--help"),
        "a config error": partial(
            seconds_until, "error:", "train", "-c", "VGG11", "-o", "Arch.x=1"
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        for lines in (130_000, 1_300_000):
            path = write_list(Path(folder), (32, 32), ".png", 128, lines)
            key = "DataLoader.Train.dataset"
            settings = [f"{key}.name=ImageNetDataset", f"{key}.cls_label_path={path}"]
            overrides = [f"-o{it}" for it in [*settings, "Global.eval_during_train=false"]]
            turns[f"a narrow network on a list of {lines:,} images"] = partial(
                seconds_until, "[Train]", "train", "-c", "cifar100_small", *overrides
            )
        return markdown_table(
            ["command", "seconds"], list(interleave(turns, request.rounds).items())
        )
