"""Two processes on the frameworks' own launchers, in a network namespace that has only loopback."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, TINY, assert_same_arrays, read_metrics

from ppcomo.weights.formats import read_weights

LAUNCHERS = {
    "paddle": ["paddle.distributed.launch", "--nproc_per_node=2", "--host=127.0.0.1"],
    "torch": ["torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"],
}
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
NO_NORM = """
from ppcomo import register_model
from ppcomo.blueprints.parts import Como, Conv, Head

@register_model
def NoNorm(class_num, width):
    layers = [Conv(3, width, batch_norm=False), Como(width, 8, stride=2, batch_norm=False)]
    return {"body": layers, "head": Head(8, class_num)}
"""
COUNT_GRAPHS = """
import atexit, torch
from torch._dynamo.utils import counters

compile = torch.compile  # Tracing is what matters here, so no kernels are generated.
torch.compile = lambda function, **_: compile(function, backend="aot_eager", dynamic=False)

@atexit.register
def report():
    graphs, breaks = counters["stats"]["unique_graphs"], len(counters["graph_break"])
    print(f"{graphs} graphs, {breaks} breaks\\n", end="")
"""
PRETEND_GPU = """
import paddle
from paddle import distributed

devices, new_group, backends = ["gpu:0"], distributed.new_group, {}
paddle.get_device = lambda: devices[-1]
paddle.set_device = lambda device: devices.append(device)

def spy(name, real):
    def call(first, second, group=None):
        print(f"{name} on {devices[-1]} over {backends.get(group)}\\n", end="")
        return real(first, second, group)
    setattr(distributed, name, call)

def grouped(backend=None):
    backends[group := new_group(backend=backend)] = backend
    return group

distributed.new_group = grouped
for name in "all_gather_object", "broadcast_object_list":
    spy(name, getattr(distributed, name))

from ppcomo.backends import init_process_group

group = init_process_group("paddle", "cpu")
ranks = group.all_gather(lambda: group.rank)
print(f"{ranks} {group.broadcast(lambda: 7)} {devices[-1]}\\n", end="")
raise SystemExit
"""


@pytest.fixture(autouse=True, scope="module")
def needs_isolation():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("the launchers listen on every interface, so this needs `unshare` and `ip`")


def start(tool, settings, *arguments, processes=2):
    launcher = [*ISOLATED, sys.executable, "-m", *LAUNCHERS[settings["Global.backend"]]]
    command = [*(launcher if processes > 1 else [sys.executable]), ROOT / f"tools/{tool}.py"]
    command += ["-c", TINY, *arguments, *(f"-o{key}={value}" for key, value in settings.items())]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(*arguments, **options):
    with start(*arguments, **options) as process:
        output = process.stdout.read()
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("optimizer", ["Momentum", pytest.param("Muon", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("backend", "tuned"), [("paddle", True), ("paddle", False), ("torch", True)]
)
def test_two_processes_equal_one_with_the_doubled_batch(folders, backend, tuned, optimizer):
    Path("net.py").write_text(NO_NORM)
    (folders / "train/red/0.png").unlink()  # So that the last step's shares are unequal.
    settings = {"Global.backend": backend, "Global.tuned_kernels": tuned, "Arch.name": "NoNorm"}
    settings["Optimizer.name"] = optimizer
    if optimizer == "Muon":  # On warped images it blows up the rounding of sums past 1e-6.
        settings["Global.transforms"] = "crop_and_flip"
    size = "DataLoader.Train.sampler.batch_size"
    output = finish("train", settings | {size: 5, "Global.update_freq": 2}, "--import=net.py")
    assert "total batch size 20 over 2 processes" in output
    alone = settings | {size: 20, "Global.output_dir": "alone"}
    finish("train", alone, "--import=net.py", processes=1)
    for key, array in read_weights("alone/latest").arrays.items():
        np.testing.assert_allclose(read_weights("run/latest").arrays[key], array, atol=1e-6)
    for ours, theirs in zip(read_metrics("run"), read_metrics("alone"), strict=True):
        assert ours | {"images_per_second": 0} == pytest.approx(theirs | {"images_per_second": 0})


@pytest.mark.full
def test_a_compiled_step_is_one_graph_across_processes(folders):
    Path("count.py").write_text(NO_NORM + COUNT_GRAPHS)
    settings = {"Global.backend": "torch", "Arch.name": "NoNorm", "Global.update_freq": 2}
    settings["DataLoader.Train.sampler.batch_size"] = 5
    output = finish("train", settings | {"Global.to_static": True}, "--import=count.py")
    assert output.count("2 graphs, 0 breaks") == 2, output  # The other is `should_compile`'s trial.
    finish("train", settings | {"Global.output_dir": "eager"}, "--import=count.py")
    for key, array in read_weights("eager/latest").arrays.items():
        np.testing.assert_allclose(read_weights("run/latest").arrays[key], array, atol=1e-6)


def test_paddles_messages_stay_off_the_gpu():
    Path("gpu.py").write_text(PRETEND_GPU)
    output = finish("train", {"Global.backend": "paddle"}, "--import=gpu.py")
    assert "[0, 1] 7 gpu:0" in output
    calls = {line for line in output.splitlines() if " over " in line}
    assert calls == {
        f"{it} on cpu over gloo" for it in ("all_gather_object", "broadcast_object_list")
    }


@pytest.mark.full
@pytest.mark.parametrize("backend", LAUNCHERS)
def test_an_unreadable_image_in_one_process_stops_all_and_the_job_resumes(folders, backend):
    settings = {"Global.backend": backend, "DataLoader.Train.sampler.batch_size": 2}
    finish("train", settings | {"Global.output_dir": "unbroken"})
    image = folders / "train/red/0.png"
    whole = image.read_bytes()
    image.write_bytes(whole[:100])
    with start("train", settings) as job:
        output = job.stdout.read()
    assert job.returncode != 0
    assert str(image) in output
    image.write_bytes(whole)
    assert "Resuming" in finish("train", settings)
    assert_same_arrays(read_weights("run/latest").arrays, read_weights("unbroken/latest").arrays)


@pytest.mark.full
@pytest.mark.parametrize("backend", LAUNCHERS)
def test_a_job_survives_a_stop_and_a_killed_process(cli, folders, backend):
    settings = {
        "Global.backend": backend,
        "Global.epochs": 40,
        "Global.print_batch_step": 1,
        "DataLoader.Eval.sampler.batch_size": 5,
    }
    for sign, number in [("[Train]", signal.SIGTERM), ("best metric", signal.SIGKILL)]:
        with start("train", settings) as job:
            assert any(sign in line for line in job.stdout)
            workers = psutil.Process(job.pid).children()
            workers[-1].send_signal(number)
            job.stdout.read()
        assert job.returncode != 0
        assert not psutil.wait_procs(workers, timeout=60)[1]
    assert "Resuming" in finish("train", settings)
    finish("train", settings | {"Global.output_dir": "unbroken"})
    assert_same_arrays(read_weights("run/latest").arrays, read_weights("unbroken/latest").arrays)

    saved = settings | {"Global.pretrained_model": "run/latest"}
    found, reported = cli("eval", "-c", TINY, o=saved).json(), read_metrics("run")[-1]
    assert (found["top1"], found["images"]) == (reported["eval_top1"], 12)
    assert found["loss"] == pytest.approx(reported["eval_loss"], rel=1e-3)
    assert finish("eval", saved).count('"images": 12}') == 1
    cli("train", "-c", TINY, o=settings).refused("number of processes was 2")
