"""`eval --details`, against scikit-learn."""

import csv
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import TINY, write_folders
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

from ppcomo.data.source import Dataset
from ppcomo.engine.predictions import Predictions

NAMES = {"blue": "$<b>_\\x$", "green": "=1+1", "red": "红, red"}


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_details_agree_with_the_score_and_with_scikit_learn(cli, tmp_path):
    data = write_folders(tmp_path / "data")
    for number in range(3):  # Mistakes for the network to make.
        shutil.move(data / f"test/red/{number}.png", data / f"test/blue/red{number}.png")
    (data / "test/green/broken.png").write_text("not a picture")
    for folder in list(data.glob("*/*")):
        folder.rename(folder.with_name(NAMES[folder.name]))
    skip = {"DataLoader.Eval.loader.skip_unreadable": True}
    cli("train", "-c", TINY, o=skip).ok()
    weights = {"Global.pretrained_model": "run/latest"}
    scores = cli("eval", "-c", "run/config.yaml", "--details", "new/details", o=weights).json()

    images = read_csv("new/details/predictions.csv")
    labels, guesses = ([int(row[key]) for row in images] for key in ("class_id", "predicted_id"))
    assert len(images) == scores["images"] == 12
    assert 0 < np.mean([int(row["correct"]) for row in images]) == scores["top1"] < 1
    assert all(Path(row["image"]).parent.name == row["class"].lstrip("'") for row in images)
    assert all(1 / 3 <= float(row["score"]) <= 1 for row in images)

    classes = read_csv("new/details/per_class.csv")
    assert [row["class"] for row in classes] == ["$<b>_\\x$", "'=1+1", "红, red"]
    expected = precision_recall_fscore_support(labels, guesses, zero_division=np.nan)
    for key, values in zip(["precision", "recall", "f1", "images"], expected, strict=True):
        ours = [float(row[key] or "nan") for row in classes]
        assert ours == pytest.approx(values, abs=1e-6, nan_ok=True)
    with Image.open("new/details/confusion_matrix.png") as picture:
        assert np.asarray(picture).std() > 10


def test_a_file_in_place_of_the_folder_is_refused(cli, tiny_run):
    Path("taken").touch()
    weights = {"Global.pretrained_model": tiny_run / "latest"}
    cli("eval", "-c", tiny_run / "config.yaml", "--details", "taken", o=weights).refused("taken")


def test_the_first_process_writes_what_all_of_them_saw(tmp_path):
    dataset, shares = Dataset(list("abcd"), np.array([0, 1, 1, 0])), []
    for indices, leads in [([1, 3], False), ([0, 2], True)]:
        group = SimpleNamespace(
            is_main=leads, all_gather=lambda work: shares.append(work()) or shares
        )
        predictions = Predictions(SimpleNamespace(dataset=dataset, group=group, class_num=2), None)
        predictions.observe(SimpleNamespace(indices=indices), np.log([[0.9, 0.1], [0.2, 0.8]]))
        predictions.write(tmp_path)
        assert Path("predictions.csv").exists() == leads
    rows = [row["image"] + row["predicted"] + row["score"] for row in read_csv("predictions.csv")]
    assert rows == ["a00.9", "b00.9", "c10.8", "d10.8"]
