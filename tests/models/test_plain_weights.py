"""A plain network's weights as the start of its COMO variant's training."""

import numpy as np
import pytest
from helpers import TINY, randomise_norms, read_metrics

from ppcomo import UserError, build_model, expand, load_weights, save_weights
from ppcomo.models.frameworks import framework_of
from ppcomo.models.loading import load_file
from ppcomo.weights.formats import read_weights, write_weights
from ppcomo.weights.record import Record

NARROW = {"class_num": 5, "image_size": 32, "width": 4}
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 32, 32)).astype(np.float32)


def logits(model):
    return framework_of(model).trace(model, IMAGES)[""]


def saved(name, path="plain.pdparams", **options):
    model = randomise_norms(build_model(name, **NARROW | options))
    save_weights(model, path)
    return model


def start_from(model, path="plain.pdparams"):
    load_file(model, read_weights(path), fine_tuning=True)
    return model


@pytest.mark.parametrize("backend", ["paddle", "torch"])
@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("ResNet18", {}, "plain.pdparams"),
        ("ResNet50", {"splits": 3, "split_kernel": 5}, "plain.safetensors"),
        ("ResNet18", {"split_norm": False}, "plain.pt"),
        ("VGG11", {"placement": "all"}, "plain.pdparams"),
        ("VGG11", {"splits": 1}, "plain.pdparams"),
    ],
)
def test_the_variant_starts_with_the_same_function(name, options, path, backend):
    expected = logits(saved(name, path))
    variant = start_from(build_model(f"{name}_COMO", **NARROW, **options, backend=backend), path)
    assert np.abs(logits(variant) - expected).max() < 1e-5 * np.abs(expected).max()


def test_the_splits_are_those_of_expand():
    wider = expand(saved("ResNet18"), image_size=32)
    variant = start_from(build_model("ResNet18_COMO", **NARROW))
    for key, tensor in wider.state_dict().items():
        np.testing.assert_array_equal(variant.state_dict()[key].numpy(), tensor.numpy(), key)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("source", "source_options", "target", "target_options"),
    [
        ("ResNet18_COMO", {"splits": 2}, "ResNet18_COMO", {"splits": 4}),
        ("ResNet34", {}, "ResNet18_COMO", {}),
        ("ResNet18", {"stem": "large"}, "ResNet18_COMO", {}),
        ("ResNet18", {"shortcut": "avgpool"}, "ResNet18_COMO", {}),
        ("ResNet18", {"width": 8}, "ResNet18_COMO", {}),
        ("ResNet18_COMO", {}, "ResNet18", {}),
        ("VGG11", {}, "VGG11_COMO", {"split_kernel": 1}),
    ],
)
def test_other_networks_are_still_refused(
    source, source_options, target, target_options, recorded, tmp_path
):
    saved(source, **source_options)
    if not recorded:
        write_weights(tmp_path / "plain.pdparams", read_weights("plain").arrays, {}, Record())
    with pytest.raises(UserError, match="stem" if "stem" in source_options else "does not fit"):
        start_from(build_model(target, **NARROW | target_options))


def test_only_training_expands(cli, folders):
    saved("ResNet18", class_num=3, image_size=16)
    with pytest.raises(UserError, match="does not fit"):
        load_weights(build_model("ResNet18_COMO", **NARROW | {"class_num": 3}), "plain")
    cli("eval", "-c", TINY, o={"Global.pretrained_model": "plain"}).refused("does not fit")


def test_training_expands_and_says_so(cli, folders, tmp_path):
    saved("ResNet18", class_num=10, image_size=16)
    cli("train", "-c", TINY, o={"Global.pretrained_model": "plain"}).ok()
    log = (tmp_path / "run/train.log").read_text()
    assert "COMO at stage2.0.shortcut, stage3.0.shortcut, stage4.0.shortcut" in log
    assert "the head is new" in log
    history = read_metrics("run")
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    first, second = np.split(read_weights("run/latest").arrays["stage2.0.shortcut.conv.weight"], 2)
    assert np.abs(first - second).max(axis=(1, 2, 3)).min() > 1e-4
