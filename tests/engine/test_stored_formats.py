"""What a format wrote must open in every later version. Never regenerate a `format_*` folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_arrays, read_metrics
from shapes import save, shape, write_classes

import ppcomo
from ppcomo.arch import get_weights
from ppcomo.config import load_config
from ppcomo.weights.formats import read_pickle, read_weights, write_pickle

STORED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("backend", ["paddle", "torch"])
def test_a_stored_run_is_scored_and_carried_on(cli, backend):
    shutil.copytree(STORED / backend, "run")
    [stored] = read_metrics("run")
    found = cli("eval", "-c", "run/config.yaml", "-o", "Global.pretrained_model=run/latest").json()
    assert found == pytest.approx(json.loads(Path("run/scores.json").read_text()), rel=1e-4)
    assert "Resuming in epoch 2 at step 3" in cli("train", "-c", "run/config.yaml").ok().err
    first, second = read_metrics("run")
    assert first == stored
    assert second["train_loss"] < first["train_loss"]


@pytest.mark.parametrize("file", ["weights.pt", "weights.safetensors"])
def test_stored_weights_load(file):
    model = ppcomo.build_model("VGG11_COMO", class_num=10, width=1)
    ppcomo.load_weights(model, STORED / file)
    assert_same_arrays(get_weights(model), read_weights(STORED / "paddle/latest").arrays)


def wide(name, random):
    return shape(name, random, (48, 32))


@pytest.fixture
def stored(cli):
    """Copies a stored run on the user's own images to `run`, and writes those images again."""
    write_classes("data/train", 10, draw=wide), write_classes("data/test", 4, draw=wide)
    Path("data/train/empty").mkdir()
    save("deep.png", (60000 * wide("cross", np.random.default_rng(0))).astype("u2"))

    def copy(name):
        shutil.copytree(STORED.parent / name, "run")
        return json.loads(Path("run/scores.json").read_text())

    return copy


LATEST = {"Global.pretrained_model": "run/latest", "Global.data_dir": "data"}
NETWORK = {"Arch.name": "VGG11_COMO", "Arch.width": 1}
COMMAND = NETWORK | {"Global.image_shape": "[3,32,32]", "Global.data_dir": "data"}
COMMAND |= {"DataLoader.Train.sampler.batch_size": 5, "Global.output_dir": "run"}


@pytest.mark.parametrize("config", ["run", "image_folder"])
@pytest.mark.parametrize("name", ["format_1/own_images", "format_2/own_images"])
def test_a_stored_run_keeps_its_preprocessing(cli, stored, name, config):
    scores, answer = stored(name), json.loads(Path("run/answer.json").read_text())
    assert cli("eval", "-c", config, o=LATEST | NETWORK).json() == pytest.approx(scores, rel=1e-4)
    cli("export_model", "-c", config, "-oGlobal.save_inference_dir=out", o=LATEST | NETWORK).ok()
    for source in (
        ["-c", config, *(f"-o{k}={v}" for k, v in (LATEST | NETWORK).items())],
        ["--export", "out"],
    ):
        found = cli("infer", *source, "deep.png").json()
        assert found["label_names"] == answer["label_names"]
        assert found["scores"] == pytest.approx(answer["scores"], abs=1e-4)


def test_the_same_command_carries_a_run_on_under_the_defaults_that_it_began_with(cli, stored):
    stored("format_1/own_images")
    before = load_config("run")
    longer = COMMAND | {"Global.epochs": 5, "EMA.decay": 0.5}
    assert "Resuming in epoch 5" in cli("train", "-c", "image_folder", o=longer).ok().err
    after = load_config("run")
    assert after.DataLoader == before.DataLoader
    assert (after.Global.precise_bn, after.Global.mirror_head, after.EMA.warmup) == (False,) * 3
    assert read_weights("run/latest").record.class_names == ["cross", "empty", "frame", "square"]


def test_a_run_of_format_2_carries_on(cli, stored):
    scores = stored("format_2/own_images")
    last = cli("train", "-c", "run", o={"Global.epochs": 5, "Global.data_dir": "data"}).json()
    assert (last["epoch"], last["eval_loss"] < 2 * scores["loss"]) == (5, True)


def test_images_held_out_by_position_stay_held_out_once_the_run_has_gone_on(cli, stored):
    scores = stored("format_1/holdout")
    assert cli("eval", "-c", "run", o=LATEST).json() == pytest.approx(scores, rel=1e-4)
    last = cli("train", "-c", "run", o={"Global.epochs": 5, "Global.data_dir": "data"}).json()
    shutil.copy("deep.png", "data/train/cross/00.png")
    assert cli("eval", "-c", "run", o=LATEST).json()["loss"] == pytest.approx(last["eval_loss"])


def test_a_false_score_of_format_1_is_refused(cli, stored):
    stored("format_1/holdout_in_eval")
    cli("eval", "-c", "run", o=LATEST).refused("has trained on them")
    assert "trained on its held-out images" in cli("report", "run").err
    going_on = cli("train", "-c", "run", o={"Global.epochs": 5, "Global.data_dir": "data"}).ok()
    assert "12 images to test on" in going_on.err
    shutil.rmtree("run")
    stored("format_1/holdout")
    shutil.copy("deep.png", "data/train/cross/00.png")
    cli("eval", "-c", "run", o=LATEST).refused("by position")
    alone = LATEST | NETWORK | {"Global.data_dir": "data/train"}
    cli("eval", "-c", "image_folder", o=alone).refused("by position")


def test_an_export_of_format_2_keeps_its_scale(stored):
    stored("format_2/own_images")
    [found] = ppcomo.Predictor(STORED.parent / "format_2/export").predict("deep.png")
    answer = json.loads(Path("run/answer.json").read_text())
    assert found == answer | {"scores": pytest.approx(answer["scores"], abs=1e-4)}


def test_stored_weights_need_none_of_the_code_that_only_trained_them(cli, stored):
    scores = stored("format_1/own_images")
    progress, record = read_pickle(states := Path("run/latest.pdstates"))
    progress["config"]["DataLoader"]["Train"]["dataset"]["transform_ops"].append({"Mine": {}})
    write_pickle(states, progress, record)
    found = cli("eval", "-c", "image_folder", o=LATEST | NETWORK).json()
    assert found == pytest.approx(scores, rel=1e-4)
    tuning = COMMAND | LATEST | {"Global.epochs": 1, "Global.output_dir": "next"}
    cli("train", "-c", "image_folder", o=tuning).ok()
