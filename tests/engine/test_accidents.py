"""Kills, signals and full disks. The same command must end with an unbroken run's weights."""

import errno
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock
from helpers import ROOT, TINY, assert_same_arrays, read_metrics, sweep

from ppcomo import UserError
from ppcomo.engine.run_folder import RunFolder
from ppcomo.weights.checkpoint import SUFFIXES, Checkpoint
from ppcomo.weights.formats import read_pickle

BUSY = {
    "Global.save_interval": 1,
    "Global.keep_checkpoints": 2,
    "Global.print_batch_step": 1,
    "EMA.decay": 0.5,
    "DataLoader.Train.dataset.batch_transform_ops": "[MixupOperator]",
    "DataLoader.Train.loader.num_workers": 2,
}


@pytest.fixture(params=["paddle", "torch"])
def settings(request, folders):
    return BUSY | {"Global.backend": request.param}


def start(settings, **options):
    overrides = [f"-o{key}={value}" for key, value in settings.items()]
    command = [sys.executable, ROOT / "tools/train.py", "-c", TINY, *overrides]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def read_until(process, sign):
    return next((line for line in process.stderr if sign in line), None)


def assert_equals_unbroken(cli, settings, run="run"):
    cli("train", "-c", TINY, o=settings | {"Global.output_dir": run}).ok()
    cli("train", "-c", TINY, o=settings | {"Global.output_dir": "unbroken"}).ok()
    for name in ("latest", "best_model"):
        ours, theirs = (Checkpoint.read(Path(folder, name)) for folder in (run, "unbroken"))
        assert_same_arrays(ours.weights, theirs.weights)
        assert_same_arrays(ours.training_state, theirs.training_state)
    ours, theirs = (
        [line | {"images_per_second": 0} for line in read_metrics(folder)]
        for folder in (run, "unbroken")
    )
    assert ours == theirs
    assert sorted(os.listdir(run)) == sorted(os.listdir("unbroken"))  # noqa: PTH208


def assert_files_whole(run="run"):
    for file in Path(run).glob("[!.]*"):
        if file.suffix in SUFFIXES:
            assert read_pickle(file)[1].checkpoint


@pytest.mark.parametrize("number", sweep([signal.SIGINT, signal.SIGTERM], [signal.SIGTERM]))
def test_a_signal_saves_the_place(cli, settings, number):
    settings |= {"Global.epochs": 6}
    with start(settings) as process:
        assert read_until(process, "[Epoch 2/6][Iter: 1/")
        process.send_signal(number)
        assert "Run the same command to continue" in process.stderr.read()
    assert process.returncode == 1
    assert Checkpoint.read(Path("run/latest")).progress["step"] > 0
    assert_equals_unbroken(cli, settings)


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.full)])
def test_kills_at_random_moments(cli, settings, kills):
    moments = random.Random(kills)
    settings |= {"Global.epochs": 2 * kills + 3}
    for kill in range(kills):
        with start(settings) as process:
            # A save follows an evaluation, and every other kill waits for one to begin.
            assert read_until(process, "best metric" if kill % 2 == 0 else "[Train]")
            deadline = time.monotonic() + 1
            while (
                kill % 2 == 0 and not Path("run/.saving").exists() and time.monotonic() < deadline
            ):
                time.sleep(0.0005)
            time.sleep(moments.uniform(0, 0.04))
            process.kill()
        assert_files_whole()
    assert_equals_unbroken(cli, settings)


class Crash(BaseException):
    pass


def test_a_crash_between_any_two_renames_of_a_save(cli, folders, monkeypatch):
    settings = BUSY | {"Global.epochs": 1}
    for survived in itertools.count():
        allowed = iter(range(survived))

        def failing(move, allowed=allowed):
            def moved(source, target):
                if ".saved" in f"{source}{target}" and next(allowed, None) is None:
                    raise Crash
                return move(source, target)

            return moved

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", failing(Path.rename))
            patch.setattr(Path, "replace", failing(Path.replace))
            try:
                cli("train", "-c", TINY, o=settings | {"Global.output_dir": f"run{survived}"}).ok()
                break
            except Crash:
                pass
        assert_equals_unbroken(cli, settings, f"run{survived}")
    assert survived == 11  # The folder, three sets of three files, and metrics.jsonl.


def test_what_a_crash_of_0_2_0_left_is_finished_or_discarded():
    left = {
        "latest.pdopt": "new",
        "latest.pdparams": "old",
        ".saved/latest.pdparams": "new",
        ".saving/latest.pdparams": "half",
    }
    for name, text in left.items():
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(text)
    with FileLock("run/.lock"), pytest.raises(UserError, match="another process is training"):
        RunFolder(Path("run"), 0).owned().__enter__()
    assert all(Path("run", name).exists() for name in left)
    with RunFolder(Path("run"), 0).owned():
        found = {it.name: it.read_text() for it in Path("run").iterdir() if it.name != ".lock"}
    assert found == {"latest.pdopt": "new", "latest.pdparams": "new"}


@pytest.mark.parametrize("failures", [3, pytest.param(50, marks=pytest.mark.full)])
def test_a_disk_that_fills_at_random_moments(cli, settings, failures, monkeypatch):
    moments = random.Random(failures)
    settings |= {"Global.epochs": failures + 3}
    for _ in range(failures):
        room = iter(range(moments.randrange(1, 14)))

        def fsync(descriptor, room=room):
            if next(room, None) is None:
                os.ftruncate(descriptor, 10)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            result = cli("train", "-c", TINY, o=settings)
        assert (result.status, "No space left" in result.err) == (1, True)
        assert_files_whole()
    assert_equals_unbroken(cli, settings)
