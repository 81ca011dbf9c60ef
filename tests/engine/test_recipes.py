"""The recipes keep their networks, and each trains through all of its stages."""

import pytest
from helpers import read_metrics

from ppcomo.config import load_config


@pytest.mark.parametrize(
    ("recipe", "original"),
    [("fast_small", "cifar100_small"), ("fast", "ResNet34_COMO"), ("best", "ResNet34_COMO")],
)
def test_a_recipe_keeps_the_network_and_the_test(recipe, original):
    ours, theirs = load_config(recipe), load_config(original)
    assert ours.Arch == theirs.Arch
    assert ours.split("Eval").dataset == theirs.split("Eval").dataset


@pytest.mark.parametrize("backend", ["paddle", "torch"])
@pytest.mark.parametrize(("recipe", "epochs"), [("fast_small", 5), ("fast", 20), ("best", 8)])
def test_a_recipe_lowers_the_loss(cli, cifar100, recipe, epochs, backend):
    smaller = {
        "Global.backend": backend,
        "Global.data_dir": cifar100,
        "Global.epochs": epochs,
        "Arch.name": "ResNet18_COMO",
        "Arch.width": 4,
        "DataLoader.Train.dataset.limit": 64,
        "DataLoader.Train.sampler.batch_size": 32,
        "DataLoader.Eval.dataset.limit": 8,
    }
    cli("train", "-c", recipe, o=smaller).ok()
    first, *_, last = read_metrics(f"output/{recipe}")
    assert last["train_loss"] < first["train_loss"] - 0.1
