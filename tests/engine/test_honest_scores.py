"""A run knows its images, its classes and its code, so that a score means what it says."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, assert_same_arrays, read_metrics
from PIL import Image
from shapes import KINDS, noise, save, write_classes, write_splits

from ppcomo.data import identity
from ppcomo.engine import code
from ppcomo.utils import user_code
from ppcomo.weights.formats import read_weights

BEST = {"Global.pretrained_model": "run/best_model"}
HOLDOUT = {f"DataLoader.{name}.dataset.holdout": 9 for name in ("Train", "Eval")}


@pytest.fixture
def train(cli):
    return lambda o={}: cli("train", "-c", TINY, o={"Global.epochs": 2} | o)


@pytest.fixture
def scored(cli):
    """The files that `eval` scores."""

    def run(o={}, config="run"):  # noqa: B006
        cli("eval", "-c", config, "--details", "details", o=BEST | o).ok()
        with Path("details/predictions.csv").open(encoding="utf-8-sig") as file:
            return {row["image"].partition("/data/")[2] for row in csv.DictReader(file)}

    return run


def add_image(path, seed=99):
    save(path, noise("", np.random.default_rng(seed)))


def rotate_classes(folder, names=KINDS):
    steps = zip(names, ["spare", *names], strict=False)
    for old, new in [*steps, ("spare", names[-1])]:
        Path(folder, old).rename(Path(folder, new))


def test_val_picks_the_checkpoint_and_test_is_scored_once(cli, train):
    write_splits("data", 12, 4), write_classes("data/test", 3)
    first = train({"Global.epochs": 4})
    assert first.err.count("[Test]") == 1
    assert (
        first.json()["test_images"] == json.loads(Path("run/test.json").read_text())["images"] == 9
    )
    assert cli("eval", "-c", "run", o=BEST).json()["images"] == 12
    apart = cli("eval", "-c", "run", o=BEST | {"DataLoader.Eval.dataset.mode": "test"}).json()
    assert apart["loss"] == pytest.approx(first.json()["test_loss"], rel=1e-5)
    assert train({"Global.epochs": 4}).json() == first.json()


@pytest.mark.parametrize("patience", [None, 1])
@pytest.mark.parametrize("named", [False, True])
def test_test_images_never_pick_a_checkpoint_or_stop_a_run(train, patience, named):
    write_classes("data/train", 12), write_classes("data/test", 4)
    settings = {"Global.epochs": 5, "Global.early_stop_patience": patience}
    settings |= {"DataLoader.Eval.dataset.image_root": "data/test"} if named else {}
    train(settings).ok()
    rotate_classes("data/test")
    train(settings | {"Global.output_dir": "other"}).ok()
    assert len(read_metrics("run")) == len(read_metrics("other"))
    assert_same_arrays(*(read_weights(f"{it}/best_model").arrays for it in ("run", "other")))


@pytest.mark.parametrize("settings", [HOLDOUT, {"DataLoader.Eval.dataset.holdout": 9}, {}])
def test_held_out_images_stay_the_same_as_others_come_and_go(train, scored, settings):
    write_classes("data", 15)
    assert "36 images to train on" in train(settings).ok().err
    held = scored()
    assert len(held) == 9
    add_image("data/cross/00.png")
    trained = {f"frame/{n}.png" for n in range(15)} - held
    Path("data", trained.pop()).unlink()
    assert scored() == held
    assert "36 images to train on" in train(settings | {"Global.epochs": 3}).ok().err
    Path("data", gone := held.pop()).rename(Path("data", gone).with_stem("renamed"))
    assert scored() == held | {f"{Path(gone).parent}/renamed.png"}


def test_weights_without_their_states_are_scored_only_where_that_is_safe(cli, train, scored):
    write_classes("data", 15)
    train().ok()
    held = scored()
    Path("run/best_model.pdstates").unlink()
    assert scored() == held
    add_image("data/cross/00.png")
    cli("eval", "-c", "run", o=BEST).refused("can't tell which", ".pdstates")


def test_another_folder_is_scored_whole(cli, train):
    write_classes("data", 15), write_classes("new", 4)
    train().ok()
    assert cli("eval", "-c", "run", o=BEST | {"Global.data_dir": "new"}).json()["images"] == 12


def test_a_split_folder_of_the_run_is_scored_whole_unless_it_was_trained_on(cli, train):
    write_splits("data", 8, 5)
    train().ok()
    assert cli("eval", "-c", "run", o=BEST | {"Global.data_dir": "data/val"}).json()["images"] == 15
    cli("eval", "-c", "run", o=BEST | {"Global.data_dir": "data/train"}).refused("has trained on")


def test_images_that_were_all_trained_on_cant_be_held_out_afterwards(cli, train):
    write_classes("data", 6)
    train({"Global.eval_during_train": False}).ok()
    cli("eval", "-c", "run", "-o", "Global.pretrained_model=run/latest").refused("has trained on")


def test_fine_tuning_holds_out_what_the_starting_weights_did(train, scored):
    write_classes("data", 15)
    train().ok()
    held = scored()
    write_classes("data/cross", 5, ["more"], noise)
    train(BEST | {"Global.output_dir": "next"}).ok()
    assert scored({"Global.pretrained_model": "next/best_model"}, "next") == held


def test_holdout_draws_from_the_training_list(train, scored):
    settings = dict(HOLDOUT)
    for split, section in [("train", "Train"), ("test", "Eval")]:
        write_classes(f"data/{split}", 8)
        lines = [f"{split}/{it}/{n}.png {KINDS.index(it)}\n" for it in KINDS for n in range(8)]
        Path(f"data/{split}.txt").write_text("".join(lines))
        settings[f"DataLoader.{section}.dataset.name"] = "ImageNetDataset"
        settings[f"DataLoader.{section}.dataset.cls_label_path"] = f"data/{split}.txt"
    assert "15 images to train on" in train(settings).ok().err
    assert [file[:6] for file in scored()] == ["train/"] * 9


def test_copies_across_splits_are_counted_and_never_trained_on(cli, train):
    write_splits("data", 8, 3)
    shutil.copy("data/train/cross/0.png", "data/val/cross/copy.png")
    Image.open("data/train/frame/0.png").save("data/val/frame/copy.bmp")
    finding = "2 of the 11 val images are also training images"
    checked = cli("check", "-c", TINY).ok()
    assert finding in checked.out
    assert "No problems" not in checked.err
    log = train().ok().err
    assert finding in log
    assert "22 images to train on" in log


def test_copies_are_found_when_only_one_split_is_small_enough_to_decode(train, monkeypatch):
    monkeypatch.setattr(identity, "MAX_DECODED_FILES", 20)
    write_splits("data", 8, 3)
    shutil.copy("data/train/cross/0.png", "data/val/cross/copy.png")
    assert "1 of the 10 val images are also training images" in train().ok().err


def test_a_trained_image_that_moves_to_val_is_not_scored(train, scored):
    write_splits("data", 8, 3)
    train().ok()
    before = scored()
    Path("data/train/cross/0.png").rename("data/val/cross/moved.png")
    assert scored() == before


def test_other_pictures_under_the_same_names_are_another_run(train):
    write_splits("data", 8, 3), write_splits("other", 8, 3)
    train().ok()
    train({"Global.data_dir": "other"}).refused("33 images are other pictures")
    with Image.open(file := "data/train/cross/0.png") as image:
        image.convert("RGB").save(file, compress_level=0)
    again = train().ok().err
    assert "already finished" in again
    assert "WARNING" not in again
    add_image(file)
    train().refused("1 images are other pictures")


def test_wholly_other_images_in_the_same_place_are_another_run(train):
    write_splits("data", 8, 3)
    train().ok()
    shutil.rmtree("data")
    write_splits("new", 8, 3, suffix=".bmp").rename("data")
    train().refused("most of the images")


def test_past_the_limit_a_sample_is_read_but_check_reads_all(cli, train, scored, monkeypatch):
    monkeypatch.setattr(identity, "MAX_READ_FILES", 20)
    monkeypatch.setattr(identity, "SAMPLE", 5)
    write_classes("data", 15)
    assert "a sample of 5 is read" in train().ok().err
    held = scored()
    monkeypatch.setattr(identity, "MAX_READ_FILES", 100)
    assert scored() == held
    monkeypatch.setattr(identity, "MAX_READ_FILES", 20)
    assert "already finished" in train({"Global.data_dir": Path("data").rename("moved")}).ok().err
    write_classes("moved", 15, seed=1)
    train({"Global.data_dir": "moved"}).refused("5 images are other pictures")
    assert "a sample of" not in cli("check", "-c", TINY, "-o", "Global.data_dir=moved").ok().err


def test_best_model_is_scored_again_when_the_validation_images_change(cli, train):
    write_splits("data", 20, 1)
    train({"Global.epochs": 4}).ok()
    write_classes("data/val/more", 12)
    rotate_classes("data/val/more")
    for name in KINDS:
        Path("data/val/more", name).rename(f"data/val/{name}/more")
    rescored = cli("eval", "-c", "run", o=BEST).json()["top1"]
    assert rescored < max(line["eval_top1"] for line in read_metrics("run"))
    latest = cli("eval", "-c", "run", "-o", "Global.pretrained_model=run/latest").json()
    assert train({"Global.epochs": 4}).json()["eval_top1"] == latest["top1"]
    assert f"best_model has {rescored}" in train({"Global.epochs": 6}).ok().err
    later = [line["eval_top1"] for line in read_metrics("run")[4:]]
    assert cli("eval", "-c", "run", o=BEST).json()["top1"] == max(rescored, *later)


def brightness(name, random):
    return (int(name) + random.random((8, 8))) / 13


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_classes_keep_their_identity(cli, train, first):
    names = [str(number) for number in range(first, first + 12)]
    write_splits("data", 2, 1, classes=names, draw=brightness)
    train().ok()
    expected = cli("eval", "-c", "run", o=BEST).json()
    for labels in (names, range(12), range(11, -1, -1)):
        lines = [f"data/val/{it}/0.png {label}\n" for it, label in zip(names, labels, strict=True)]
        Path("list.txt").write_text("".join(lines))
        listed = {"DataLoader.Eval.dataset": "{name: ImageNetDataset, cls_label_path: list.txt}"}
        assert cli("eval", "-c", "run", o=BEST | listed).json() == expected
    Path("map.txt").write_text("".join(f"{name} grade {name}\n" for name in names))
    infer = ["infer", "-c", "run", "data/val/10/0.png"]
    mapped = cli(*infer, o=BEST | {"Infer.PostProcess.class_id_map_file": "map.txt"}).json()
    assert mapped["label_names"] == [
        f"grade {it}" for it in cli(*infer, o=BEST).json()["label_names"]
    ]


def test_a_label_map_cant_give_a_class_anothers_name(cli, tiny_run):
    Path("map.txt").write_text("0 red\n1 green\n2 blue\n")
    settings = {"Global.pretrained_model": tiny_run / "latest"}
    settings["Infer.PostProcess.class_id_map_file"] = "map.txt"
    image = tiny_run.parent / "data/test/red/0.png"
    cli("infer", "-c", tiny_run, image, o=settings).refused("name red", "trained as blue")


def test_folders_are_scored_in_the_numbers_of_the_training_list(cli, train):
    write_splits("data", 12, 4)
    lines = [f"train/{it}/{n}.png {2 - KINDS.index(it)}\n" for it in KINDS for n in range(12)]
    Path("data/list.txt").write_text("".join(lines))
    listed = {"DataLoader.Train.dataset": "{name: ImageNetDataset, cls_label_path: data/list.txt}"}
    assert train(listed | {"Global.epochs": 10}).json()["eval_top1"] > 0.9
    expected = cli("eval", "-c", "run", o=BEST).json()
    assert cli("eval", "-c", TINY, o=BEST | {"Global.data_dir": "data/val"}).json() == expected
    lines = [f"data/val/{it}/{n}.png {KINDS.index(it)}\n" for it in KINDS for n in range(4)]
    Path("val.txt").write_text("".join(lines))
    other = {"DataLoader.Eval.dataset": "{name: ImageNetDataset, cls_label_path: val.txt}"}
    assert cli("eval", "-c", "run", o=BEST | other).json() == expected
    assert expected["top1"] > 0.9


def test_a_class_that_loses_its_images_keeps_its_number(train):
    write_splits("data", 8, 3)
    train().ok()
    shutil.rmtree("data/train/cross")
    train({"Global.epochs": 3}).ok()
    assert read_weights("run/latest").record.class_names == list(KINDS)
    write_classes("data/train", 2, ["rising"])
    train({"Global.epochs": 4}).refused("other classes", "rising")


@pytest.mark.parametrize("config", ["run", TINY])
def test_weights_are_used_at_their_own_size_unless_another_is_asked_for(cli, train, config):
    write_splits("data", 8, 3)
    last = train({"Global.image_shape": "[3,24,24]"}).json()
    weights = {"Global.pretrained_model": "run/latest"}
    assert cli("eval", "-c", config, o=weights).json()["loss"] == pytest.approx(last["eval_loss"])
    cli("export_model", "-c", config, "--format", "onnx", o=weights).ok()
    assert json.loads(Path("inference/ppcomo.json").read_text())["image_shape"] == [3, 24, 24]
    asked = cli("eval", "-c", config, o=weights | {"Global.image_shape": "[3,80,80]"})
    assert asked.json()["loss"] != pytest.approx(last["eval_loss"])
    assert "trained for 24 x 24 pixels, and get 80 x 80" in asked.err


def test_a_size_that_listed_transforms_would_ignore_is_refused(cli):
    cli(
        "train", "-c", "digits", o={"Global.epochs": 1, "Arch.width": 2, "Global.output_dir": "run"}
    )
    cli("eval", "-c", "run", o=BEST | {"Global.image_shape": "[3,8,8]"}).refused("16 x 16")


def test_the_shipped_operator_is_not_taken_for_an_edit():
    for name, digest in code.OPERATOR_AS_SHIPPED.items():
        assert user_code.digest(code.PACKAGE / name) == digest


@pytest.mark.parametrize("name", code.OPERATOR_AS_SHIPPED)
def test_a_run_of_an_edited_operator_is_another_run(cli, train, monkeypatch, name):
    write_splits("data", 4, 1)
    monkeypatch.setattr(code, "PACKAGE", shutil.copytree(code.PACKAGE, Path("copy")))
    source = (file := code.PACKAGE / name).read_text()
    file.write_text(source.replace("        return ", "        return -"))
    train().ok()
    file.write_text(source + "# As it came.\n")
    train().refused(name)
    cli("eval", "-c", "run", o=BEST).refused(f"your own code in {name}")
