"""Inputs at and past the stated limits, in a process whose memory and CPU time are capped."""

import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from helpers import ROOT, TINY, Result
from PIL import Image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from ppcomo.cli import main
sys.exit(main())
"""


def capped(*arguments):
    environment = {"PYTHONPATH": str(ROOT), "PPCOMO_DATA": "data", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return Result(done.returncode, done.stdout, done.stderr)


def test_multiplying_aliases():
    lines = [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 999}]" for n in range(1, 20)]
    Path("mine.yaml").write_text("\n".join(["a0: &a0 x", *lines]))
    capped("check", "-c", "mine.yaml").refused("more than 100,000 values")


def test_a_config_without_end():
    capped("check", "-c", "/dev/zero").refused("too large")


def test_an_image_just_past_the_limit(folders):
    Image.new("1", (13_400, 13_400)).save(folders / "train/red/huge.png")
    result = capped("check", "-c", TINY)
    result.refused("found 1 problem")
    assert "huge.png" in result.out


def test_an_archive_that_unpacks_past_the_limit():
    member = tarfile.TarInfo("cifar-100-python/train")
    member.size = 2**32
    Path("data").mkdir()
    Path("data/cifar-100-python.tar.gz").write_bytes(member.tobuf())
    capped("train", "-c", "ResNet18").refused("more than 1 GiB")


def test_a_list_of_imagenets_length_is_read_to_its_last_line():
    lines = (f"train/n{n % 999:08}/n{n % 999:08}_{n}.JPEG {n % 999}\n" for n in range(1_300_000))
    Path("list.txt").write_text("".join(lines) + "last.JPEG 1000\n")
    dataset = "DataLoader.Train.dataset={name: ImageNetDataset, cls_label_path: list.txt}"
    result = capped("train", "-c", TINY, "-o", dataset, "-o", "Arch.class_num=1000")
    result.refused("line 1300001: label 1000")
