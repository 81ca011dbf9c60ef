"""That the benchmark runs and reports. What it measures is never asserted."""

import os
import re
import sys
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import pytest

from ppcomo import process
from ppcomo.benchmark import backbones, commands, networks
from ppcomo.benchmark.timing import BenchmarkOptions, interleave, interleave_processes
from ppcomo.process import thread_count
from ppcomo.utils.errors import RunError

QUICK = BenchmarkOptions(rounds=2, seconds=0)


@pytest.fixture(autouse=True)
def children_find_this_module(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def note_threads(file, after_step):
    Path(file).write_text(f"{os.getenv('OMP_NUM_THREADS')} {thread_count()}")
    print("This is no answer to the parent", flush=True)
    while True:
        after_step(1)


def die(signal, after_step):
    os.kill(os.getpid(), signal)


def test_contenders_take_turns():
    calls = []
    turns = {name: lambda name=name: calls.append(name) or len(calls) for name in "ab"}
    results = interleave(turns, rounds=3)
    assert "".join(calls) == "ababab"
    assert (results["a"].median, results["b"].median, results["b"].spread) == (3, 4, 0.5)


def test_training_is_timed_beside_its_peers(cli):
    case = ["--models", "VGG11_COMO", "--sizes", 20, "--batches", 3, "-o", "Arch.width=4"]
    out = cli("benchmark", "training", *case, "--peers", "torch", "--seconds", 0.01).ok().out
    assert re.search(
        r"\| VGG11_COMO +\| fp32 +\| +20 \| +3 (\| +[\d,.]+ ±\d+%, [\d.]+ GB ){2}\|", out
    )
    assert "Against PyTorch in fp32" in out


@pytest.mark.parametrize(
    "model",
    [
        ["VGG11_COMO", "-o", "Arch.width=4"],
        pytest.param(["shufflenet_v2_x0_25"], marks=pytest.mark.full),
        pytest.param(["PPLCNet_x0_25"], marks=pytest.mark.full),
    ],
)
def test_accelerate_is_timed_beside_the_same_network_in_pytorch(cli, model):
    case = ["--sizes", 32, "--batches", 3, "--seconds", 0.01, "--models", *model]
    out = cli("benchmark", "accelerate", *case).ok().out
    assert re.search(r"\| +32 \| +3 (\| +[\d,.]+ ±\d+%, [\d.]+ GB ){2}\|", out)


@pytest.mark.full
def test_memory_is_measured_over_several_shapes(cli, monkeypatch):
    monkeypatch.setattr(backbones, "SHAPES", [3])
    case = ["--models", "ResNet18", "--sizes", 32, "--batches", 2, "-o", "Arch.width=16"]
    assert re.search(r"\| +2 (\| +0\.\d+ GB ){2}\|", cli("benchmark", "shapes", *case).ok().out)


def test_each_of_a_cases_shapes_differs_and_a_single_batch_is_made_once():
    case = networks.Case("ResNet18", "fp32", 32, 2, None, "", shapes=200)
    assert len(set(islice(case.batches(lambda *size: size), 300))) == 200
    first, second = islice(replace(case, shapes=1).batches(lambda *size: list(size)), 2)
    assert first is second and first == [32, 32]


@pytest.mark.full
def test_paddleclas_is_timed_with_and_without_us(cli, monkeypatch):
    monkeypatch.setattr(backbones, "STEPS", 2)
    case = ["--models", "PPLCNet_x0_25", "--sizes", 32, "--batches", 4, "--rounds", 1]
    assert re.search(r"\| +4 (\| +[\d,.]+ ){6}\|", cli("benchmark", "paddleclas", *case).ok().out)
    monkeypatch.delenv("PADDLECLAS_SRC")
    cli("benchmark", "paddleclas").refused("PADDLECLAS_SRC")


def test_a_mistake_in_a_contender_reaches_the_user(cli):
    cli("benchmark", "evaluation", "--models", "ResNet19").refused("ResNet19 is not a known model")
    cli("benchmark", "trainig").refused("Did you mean training?")


def test_only_the_contender_that_asks_for_one_thread_starts_with_one(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As Paddle's import leaves it,
    monkeypatch.setattr(process, "_set_by_paddle", lambda: True)  # which a child must not inherit.
    loops = {name: partial(note_threads, name) for name in ("ours", "stock")}
    results = interleave_processes(loops, QUICK, one_thread=["stock"])
    assert [(len(it.rounds), it.took_turns) for it in results.values()] == [(2, True)] * 2
    assert Path("ours").read_text().startswith("None ")
    assert Path("stock").read_text() == "1 1"


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_contender_that_is_killed_has_no_result_and_one_that_crashes_is_an_error():
    loops = {"large": partial(die, 9), "small": partial(note_threads, "note")}
    results = interleave_processes(loops, QUICK)
    assert {name: it.took_turns for name, it in results.items()} == {"small": False}
    with pytest.raises(RunError, match="crashed"):
        interleave_processes({"broken": partial(die, 15)}, QUICK)


@pytest.mark.full
def test_every_command_is_timed_beside_paddleclas_if_that_is_at_hand(cli, monkeypatch):
    workload = commands.Workload("VGG11_COMO", 4, 80, (120, 90), 4, 2)
    monkeypatch.setattr(commands, "WORKLOADS", [workload])
    out = cli("benchmark", "commands").ok().out
    assert len(re.findall(r"(?m)^\| [^|]+ \| +\d+\.\d\d \|", out)) == 20
    assert bool(re.search(r"\| train +(\| +[\d.]+ ){2}\|", out)) == bool(
        os.getenv("PADDLECLAS_SRC")
    )
