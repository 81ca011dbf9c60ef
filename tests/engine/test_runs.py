"""Training and evaluation as users run them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest
from filelock import FileLock
from helpers import ROOT, TINY, assert_same_arrays, read_metrics, write_folders
from visualdl import LogReader

from ppcomo import onednn
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.formats import read_weights

COLUMNS = "epoch lr train_loss train_top1 eval_loss eval_top1 eval_top5 images_per_second"


@pytest.fixture(params=["paddle", "torch"])
def train(request, cli, folders):
    def run(**overrides):
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        return cli("train", "-c", TINY, o={"Global.backend": request.param} | overrides)

    return run


@pytest.fixture
def score(cli):
    def run(weights="run/latest", **overrides):
        overrides = {key.replace("__", "."): value for key, value in overrides.items()}
        return cli(
            "eval", "-c", "run/config.yaml", o={"Global.pretrained_model": weights} | overrides
        )

    return run


def files_of(folder):
    return {
        path.name: path.read_bytes() for path in Path(folder).glob("*.*") if path.suffix != ".log"
    }


def curve(tag):
    [file] = Path("run/vdl").iterdir()
    points = LogReader(file_path=str(file)).get_data("scalar", tag)
    return [(point.id, point.value) for point in points]


def test_the_demo_learns_digits(cli):
    last = cli("train", "-c", "digits").json()
    found = cli("eval", "-c", "digits", "-o", "Global.pretrained_model=output/digits/latest").json()
    assert found["top1"] == last["eval_top1"] >= 0.97
    assert list(found) == ["top1", "top5", "loss", "images"]
    assert found["images"] == 360


def test_the_papers_config_runs_on_real_cifar100(cli, cifar100):
    small = {"Global.data_dir": cifar100, "Global.epochs": 2, "Arch.width": 4}
    result = cli("train", "-c", "configs/ResNet34_COMO.yaml", o=small).ok()
    assert ("stock kernels" if onednn.unavailable_reason() else "tuned kernels") in result.err
    first, second = read_metrics("output/ResNet34_COMO")
    assert second["train_loss"] < first["train_loss"]


def test_a_run_has_paddleclas_files_and_log_lines(train):
    result = train(Global__save_interval=1, Global__keep_checkpoints=2, Global__use_visualdl=True)
    assert result.json()["train_top1"] > 0.7
    sets = ("latest", "best_model", "epoch_2", "epoch_3")
    names = {f"{name}.{suffix}" for name in sets for suffix in ("pdparams", "pdopt", "pdstates")}
    names |= {"config.yaml", "metrics.jsonl", "run.json", "train.log", "vdl"}
    assert {path.name for path in Path("run").glob("[!.]*")} == names
    assert [list(line) for line in read_metrics("run")] == [COLUMNS.split()] * 3
    assert paddle.load("run/latest.pdparams")["head.fc.bias"].shape == [3]
    assert paddle.load("run/latest.pdstates")["epoch"] == 3
    for text in (result.err, Path("run/train.log").read_text()):
        assert re.search(r"\[Train]\[Epoch 2/3]\[Iter: 0/6]lr\(\w+\): .*top1: .*ips: .*eta: ", text)
        assert re.search(r"\[Eval]\[Epoch 3]\[Avg]CELoss: .*top1: [\d.]{7}, top5: 1.00000", text)


@pytest.mark.parametrize("backend", ["paddle", "torch"])
def test_either_backend_repeats_the_score_at_any_batch_size(train, score, backend):
    last = train(EMA__decay=0.5).json()
    for size in (1, 5, 128):
        found = score(Global__backend=backend, DataLoader__Eval__sampler__batch_size=size).json()
        assert (found["top1"], found["images"]) == (last["eval_top1"], 12)
        assert found["loss"] == pytest.approx(last["eval_loss"], rel=1e-4)


def test_a_finished_run_says_so_and_stays_as_it_is(train):
    last, before = train().json(), files_of("run")
    again = train()
    assert "already finished" in again.err
    assert (again.json(), files_of("run")) == (last, before)


def test_more_epochs_continue_and_keep_the_best_model(train, score, folders):
    (folders / "test").rename(folders / "val")
    train(Global__use_visualdl=True).ok()
    best = Path("run/best_model.pdparams").read_bytes()
    assert score("run/best_model").json()["top1"] == max(
        it["eval_top1"] for it in read_metrics("run")
    )
    for old, new in [("red", "was_red"), ("blue", "red"), ("green", "blue"), ("was_red", "green")]:
        (folders / "train" / old).rename(folders / "train" / new)  # From here on, scores are worse.
    assert (
        "schedule is now that of a 5-epoch"
        in train(Global__epochs=5, Global__use_visualdl=True).ok().err
    )
    lines = read_metrics("run")
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4, 5]
    assert curve("epoch/train_loss") == [
        (it["epoch"], pytest.approx(it["train_loss"])) for it in lines
    ]
    assert Path("run/best_model.pdparams").read_bytes() == best


def test_another_config_or_process_is_refused(train):
    train().ok()
    before = files_of("run")
    train(Arch__splits=3).refused("Arch.splits was 2, and is now 3")
    train(Global__epochs=2).refused("Global.epochs was 3")
    train(Global__data_dir=write_folders(Path("other"), train=5)).refused("Global.data_dir was")
    with FileLock("run/.lock"):
        train(Global__epochs=4).refused("another process")
    assert files_of("run") == before


def test_another_trainers_folder_is_not_overwritten(train):
    paddle.save({"w": paddle.ones([1])}, "run/latest.pdparams")
    train().refused("can't be continued")
    assert list(paddle.load("run/latest.pdparams")) == ["w"]


def test_a_moved_run_and_moved_data_carry_on(cli, train, folders):
    train().ok()
    shutil.copytree("run", "copy")
    changes = {"Global.epochs": 4, "Global.data_dir": folders.rename("moved")}
    cli("train", "-c", "copy/config.yaml", o=changes).ok()
    assert (len(read_metrics("run")), len(read_metrics("copy"))) == (3, 4)


@pytest.mark.parametrize("damage", ["cut", "mixed", "lost"])
def test_resuming_finds_the_newest_set_that_belongs_together(train, damage):
    train(Global__save_interval=2).ok()
    expected = read_weights("run/latest").arrays
    if damage == "lost":
        Path("run/latest.pdopt").unlink()
    else:
        other = Path("run/epoch_2.pdopt").read_bytes()
        Path("run/latest.pdopt").write_bytes(other if damage == "mixed" else other[:99])
    for file in Path("run").glob("best_model.*"):
        file.unlink()
    assert "Resuming in epoch 3" in train().ok().err
    assert_same_arrays(read_weights("run/latest").arrays, expected)


def test_resuming_from_a_named_checkpoint(train):
    train(Global__save_interval=1).ok()
    train(Global__checkpoints="run/epoch_1").refused("would overwrite")
    train(Global__checkpoints="run/epoch_1", Global__output_dir="branch").ok()
    assert_same_arrays(read_weights("branch/latest").arrays, read_weights("run/latest").arrays)
    assert Path("branch/best_model.pdparams").exists()


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(train):
    result = train(Optimizer__lr="{name: Piecewise, decay_epochs: [1], values: [0.01, 1e30]}")
    assert result.status == 1
    assert "diverged" in result.err
    assert Checkpoint.read(Path("run/latest")).progress["epoch"] == len(read_metrics("run")) == 1


@pytest.mark.parametrize("image", ["train/red/3.png", "test/red/3.png"])
def test_an_unreadable_image_stops_the_run_without_loss(cli, train, folders, image):
    train(Global__output_dir="unbroken").ok()
    whole = (folders / image).read_bytes()
    (folders / image).write_bytes(whole[:200])
    checked = cli("check", "-c", TINY)
    checked.refused("found 1 problem")
    assert image in checked.out
    train().refused(image, "skip_unreadable")
    (folders / image).write_bytes(whole)
    assert "Resuming in epoch 1" in train().ok().err
    assert_same_arrays(read_weights("run/latest").arrays, read_weights("unbroken/latest").arrays)


def test_unreadable_images_can_be_skipped_and_are_counted(train, score, folders):
    for image in ("train/red/3.png", "test/red/3.png", "test/blue/0.png"):
        (folders / image).write_text("<html>")
    skip = {f"DataLoader__{split}__loader__skip_unreadable": True for split in ("Train", "Eval")}
    assert "Skipped 1 unreadable" in train(**skip).ok().err
    result = score(DataLoader__Eval__sampler__batch_size=1)
    assert "Skipped 2 unreadable" in result.err
    assert result.json()["images"] == 10


@pytest.mark.parametrize("batch_size", [47, 1000])
def test_a_short_trial_with_a_lone_last_image_or_one_short_batch(train, batch_size):
    last = train(
        Global__epochs=1,
        Global__image_shape="[3,8,8]",
        Optimizer__lr="{name: Piecewise, values: [0.1, 0], decay_epochs: [80], warmup_epoch: 5}",
        DataLoader__Train__sampler__batch_size=batch_size,
    ).json()
    assert (last["epoch"], last["eval_top5"]) == (1, 1)


def test_fine_tuning_gets_a_new_head_and_stops_early(cli, train, folders, tiny_run):
    for split in ("train", "test"):
        shutil.rmtree(folders / split / "red")
    result = train(
        Global__pretrained_model=tiny_run / "latest",
        Global__freeze="[stem]",
        Global__epochs=50,
        Global__early_stop_patience=2,
    ).ok()
    assert "the head is new" in result.err
    assert "has not risen in 2 evaluations" in result.err
    assert len(read_metrics("run")) < 10
    ours, theirs = (read_weights(run / "latest").arrays for run in (Path("run"), tiny_run))
    assert (ours["stem.0.conv.weight"] == theirs["stem.0.conv.weight"]).all()
    cli("eval", "-c", "run/config.yaml").refused("no weights were given")


def test_evaluation_keeps_the_classes_that_were_trained(train, score, folders):
    expected = train().json()["eval_top1"]
    (folders / "train/amber").mkdir()
    assert score().json()["top1"] == expected


def test_evaluation_never_uses_random_or_unfitting_weights(cli, train, score):
    cli("eval", "-c", TINY).refused("no weights were given")
    train().ok()
    score("run/best_modle").refused("Did you mean best_model?")
    score("run").refused("is a folder")
    score(Arch__shortcut="avgpool").refused("Arch.shortcut = strided, not avgpool")


def test_a_missing_gpu_is_refused_with_the_way_out(train):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    train(Global__device="gpu").refused("-o Global.device=cpu")


def test_pytorch_trains_without_paddle_or_visualdl(folders):
    code = (
        "import sys; sys.modules.update(paddle=None, visualdl=None);"
        "from ppcomo.cli import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", code, "train", "-c", TINY, "-o", "Global.use_visualdl=true"]
    command += ["-o", f"Global.output_dir={Path('run').absolute()}"]
    refused = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (refused.returncode, "PaddlePaddle is not installed" in refused.stderr) == (2, True)
    subprocess.run([*command, "-o", "Global.backend=torch"], cwd=ROOT, check=True)
    assert len(read_metrics("run")) == 3
