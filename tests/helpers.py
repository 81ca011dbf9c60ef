"""What several test modules share."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from ppcomo.models.frameworks import framework_of

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests/tiny.yaml"
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        """The last line of the output of a command that succeeded."""
        return json.loads(self.ok().out.splitlines()[-1])

    def refused(self, *words):
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err, self.err


def sweep(cases, usual):
    """Parameters of a test, of which `make test` runs only the `usual` ones."""
    assert all(it in cases for it in usual)
    return [
        pytest.param(
            *it if isinstance(it, tuple) else [it], marks=[pytest.mark.full] * (it not in usual)
        )
        for it in cases
    ]


def timm_file(name):
    from huggingface_hub import constants, hf_hub_download

    # A longer wait than 24 days, which the environment may ask for, overflows in the hub's client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
    try:
        return hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs timm/{name}.a1_in1k from Hugging Face: {error}")


def write_folders(root, train=16, test=4, size=16):
    """root/{train,test}/<colour>/<n>.png: noise around each class's colour."""
    random = np.random.default_rng(0)
    for split, count in {"train": train, "test": test}.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.normal(colour, 30, (size, size, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    return root


def randomise_norms(model, seed=0):
    """Give every batch norm its own parameters and statistics, as training would."""
    random, framework = np.random.default_rng(seed), framework_of(model)
    weights = framework.get_weights(model)
    for key, array in weights.items():
        if key.endswith(("bn.weight", "bn._variance")):
            weights[key] = random.uniform(0.5, 1.5, array.shape).astype(array.dtype)
        elif key.endswith(("bn.bias", "bn._mean")):
            weights[key] = random.normal(0, 0.1, array.shape).astype(array.dtype)
    framework.set_weights(model, weights)
    return model


def read_metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_same_arrays(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, array in ours.items():
        np.testing.assert_array_equal(array, theirs[key], key, strict=True)
