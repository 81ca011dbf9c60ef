"""That the benchmark runs and reports. What it measures is never asserted."""

import re

from ppcomo.benchmark.timing import interleave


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


def test_a_mistake_in_a_contender_reaches_the_user(cli):
    cli("benchmark", "evaluation", "--models", "ResNet19").refused("ResNet19 is not a known model")
    cli("benchmark", "trainig").refused("Did you mean training?")
