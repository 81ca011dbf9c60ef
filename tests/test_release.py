"""`make test-release`: each way to install gives a ppcomo that works far from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image
from sklearn.datasets import load_digits

pytestmark = pytest.mark.release


def output_of(*command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Of the last commit. The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("release")
    output_of("git", "clone", ROOT, folder / "clone")
    output_of(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    [wheel], [sdist] = folder.glob("*.whl"), folder.glob("*.tar.gz")
    repository = f"git+file://localhost{ROOT}"  # Older pips refuse an address without a host.
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": repository}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_a_new_environment_trains_evaluates_exports_and_predicts(sources, kind):
    output_of(sys.executable, "-m", "venv", "new")
    output_of("new/bin/pip", "install", "--no-compile", f"ppcomo[cpu] @ {sources[kind]}")

    def ppcomo(*arguments):
        return json.loads(output_of("new/bin/ppcomo", *arguments).splitlines()[-1])

    trained = ["-c", "digits", "-o", "Global.pretrained_model=output/digits/latest"]
    last_epoch = ppcomo("train", "-c", "digits")
    assert ppcomo("eval", *trained)["top1"] == last_epoch["eval_top1"] > 0.97
    ppcomo("export_model", *trained)
    digits = load_digits()
    Image.fromarray((digits.images[15] * 255 / 16).astype(np.uint8)).save("five.png")
    assert ppcomo("infer", "--export", "inference", "five.png")["label_names"][0] == "5"
    script = "import ppcomo; print(ppcomo.Predictor('inference').predict('five.png')[0])"
    assert "'class_ids': [5," in output_of("new/bin/python", "-c", script)
    output_of("new/bin/ppcomo", "report", "output/digits")
    assert Path("output/report/report.html").exists()


def test_on_the_newest_python_pytorch_trains_without_paddle(sources, monkeypatch):
    monkeypatch.setenv("PYENV_VERSION", "3.15")
    output_of("python3.15", "-m", "venv", "new")
    output_of("new/bin/pip", "install", "--no-compile", f"ppcomo[torch] @ {sources['wheel']}")
    out = output_of("new/bin/ppcomo", "train", "-c", "digits", "-o", "Global.backend=torch")
    assert json.loads(out.splitlines()[-1])["eval_top1"] > 0.97
    output_of("new/bin/ppcomo", "report", "output/digits")
