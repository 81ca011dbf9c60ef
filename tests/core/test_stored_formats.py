"""What format 1 wrote must open in every later version. Never regenerate `format_1/`."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_arrays, read_metrics

import ppcomo
from ppcomo.arch import get_weights
from ppcomo.weights.formats import read_weights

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
