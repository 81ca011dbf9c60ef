"""The queue with real processes, in PyTorch, where Paddle and VisualDL can't be imported."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, TINY, read_metrics, sweep

from ppcomo.config import load_config
from ppcomo.experiments import queue

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
TORCH = {"Global.backend": "torch", "Global.use_visualdl": True}
OWN_MODELS = '''
import os, signal, sys, time
from pathlib import Path
import ppcomo
from ppcomo.blueprints.parts import Conv, Head
from ppcomo.data.transform import BATCH_TRANSFORMS, BatchTransform

@ppcomo.register_model
def Small(class_num):
    return {"stem": Conv(3, 4), "head": Head(4, class_num)}

@ppcomo.register_model
def Crash(class_num):
    if "train" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    return {"stem": Conv(3, 8), "head": Head(8, class_num)}

@BATCH_TRANSFORMS.register
class Wait(BatchTransform):
    """While a file `hold` exists, the second epoch's third batch waits for the signal to stop."""

    def __call__(self, images, targets, random):
        calls.append(1)
        if len(calls) == 9 and Path("hold").exists():
            number = getattr(signal, "SIGBREAK", signal.SIGTERM)
            heard, handler = [], signal.getsignal(number)
            signal.signal(number, lambda *given: heard.append(handler(*given)))
            Path("waiting").touch()
            while not heard:
                time.sleep(0.01)
        return images, targets

calls = []
'''
LIKE_WINDOWS = """
import signal, subprocess
signal.SIGBREAK = signal.CTRL_BREAK_EVENT = signal.SIGUSR1
subprocess.CREATE_NEW_PROCESS_GROUP = 0x200

class Popen(subprocess.Popen):
    def __init__(self, *arguments, creationflags=0, **options):
        self.own_group = creationflags == 0x200
        super().__init__(*arguments, **options)

    def send_signal(self, number):
        gentle = number == signal.CTRL_BREAK_EVENT and self.own_group
        super().send_signal(number if gentle else signal.SIGKILL)

subprocess.Popen = Popen
"""
QUEUE = f"""
runs:
  - configs: '{TINY}'
    models: VGG11
    set:
      DataLoader.Train.dataset.batch_transform_ops: [Wait]
      DataLoader.Train.loader.num_workers: 0
  - {{configs: '{TINY}', models: [Crash, Small]}}
"""


@pytest.fixture
def start(folders, tmp_path):
    """Start `ppcomo ARGUMENT...`; every process that it starts lacks Paddle and VisualDL too."""
    Path("own.py").write_text(OWN_MODELS)
    Path("queue.yaml").write_text(QUEUE)
    Path("sitecustomize.py").write_text(
        "import sys\nsys.modules.update(paddle=None, visualdl=None)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}

    def start(*arguments):
        command = [sys.executable, "-m", "ppcomo", *map(str, arguments), "--import", "own.py"]
        command += [f"-o{key}={value}" for key, value in TORCH.items()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=environment, **pipes)

    return start


@pytest.mark.parametrize("system", sweep(["", LIKE_WINDOWS], [""]), ids=["posix", "like Windows"])
def test_stopped_in_mid_epoch_then_continued_past_a_crash(start, system):
    with Path("sitecustomize.py").open("a") as file:
        file.write(system)
    Path("hold").touch()
    first = start("reproduce", "queue.yaml", "--time-limit", "1d")
    while not Path("waiting").exists():
        assert first.poll() is None, first.communicate()[1]
        time.sleep(0.05)
    first.send_signal(signal.SIGTERM)
    out, err = first.communicate()
    assert (first.returncode, json.loads(out)) == (1, {"finished": 0, "failed": 0, "left": 3})
    assert "3 of 3 runs to train: about" in err and "Run the same command" in err
    [run] = Path("output/runs").glob("*/*/*")

    Path("hold").unlink()
    second = start("reproduce", "queue.yaml")
    out, err = second.communicate()
    assert second.returncode == 1, err
    assert json.loads(out.splitlines()[-1]) == {"finished": 2, "failed": 1, "left": 0}
    assert "Resuming in epoch 2 at step 3" in err, err
    assert "Crash (plain), ImageFolder, seed 0 failed: killed by signal 9" in err, err
    assert [line["epoch"] for line in read_metrics(run)] == [1, 2, 3]
    assert "| Small " in out and "data:image/svg" in Path("output/queue/report.html").read_text()


def test_the_time_limit_stops_the_run_under_way_and_starts_no_other(cli, folders, monkeypatch):
    def clock():  # The limit passes once the first run has saved an epoch.
        return time.monotonic() + (1e6 if any(Path("output").rglob("metrics.jsonl")) else -1e6)

    monkeypatch.setattr(queue, "time", SimpleNamespace(monotonic=clock, sleep=time.sleep))
    Path("queue.yaml").write_text(f"seeds: [0, 1]\nruns: [configs: '{TINY}']")
    result = cli("reproduce", "queue.yaml", "--time-limit", 30, o=TORCH | {"Global.epochs": 10**5})
    assert result.json() == {"finished": 0, "failed": 0, "left": 2}
    assert "and saved" in result.err and "error" not in result.err
    [run] = Path("output/runs").glob("*/*/*")
    assert load_config(run / "config.yaml").Global.seed == 0


@pytest.mark.full
def test_runs_side_by_side_reach_the_scores_of_runs_in_turn(start):
    Path("queue.yaml").write_text(f"seeds: [0, 1]\nruns: [{{configs: '{TINY}', models: Small}}]")
    losses = []
    for jobs in (1, 2):
        process = start(
            "reproduce", "queue.yaml", "--time-limit=59", "--jobs", jobs, "--output", jobs
        )
        out, err = process.communicate()
        assert json.loads(out.splitlines()[-1]) == {"finished": 2, "failed": 0, "left": 0}, err
        runs = sorted(Path(str(jobs), "runs").glob("*/*/*"))
        losses.append([read_metrics(run)[-1]["eval_loss"] for run in runs])
    assert err.index("Run 2 of 2") < err.index("[Run 1]") and "[Run 2]" in err
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and len(set(losses[0])) == 2


@pytest.mark.full
def test_a_run_of_other_code_is_trained_again_and_the_others_are_not(start):
    Path("queue.yaml").write_text(f"runs: [{{configs: '{TINY}', models: [VGG11, Small]}}]")

    def reproduce(source):
        Path("own.py").write_text(source)
        process = start("reproduce", "queue.yaml", "--time-limit=59", "-oGlobal.epochs=1")
        log = process.communicate()[1]
        assert process.returncode == 0, log
        return [
            len(list(Path("output/runs/ImageFolder", it).iterdir())) for it in ("VGG11", "Small")
        ]

    assert reproduce(OWN_MODELS) == [1, 1]
    assert reproduce(OWN_MODELS + "# A comment.") == [1, 1]
    assert reproduce(OWN_MODELS.replace("4", "6")) == [1, 2]
