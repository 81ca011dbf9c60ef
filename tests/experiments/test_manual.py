"""docs/extending.md, run as it is printed."""

import csv
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_metrics
from scipy import stats

from ppcomo.config.yaml_text import read_yaml

PAGE, OTHER_PARTS = (ROOT / "docs/extending.md").read_text("utf-8").split("## Other parts")
SHORTER = ["-oGlobal.epochs=2", "-oArch.width=4", "-oGlobal.use_visualdl=false"]


def labels(text):
    """The headings of the table in it, then each row's network, variant and seeds."""
    header, _, *rows = [re.split(r" *\| *", it)[1:-1] for it in re.findall(r"(?m)^\|.*", text)]
    return [header, *(row[:3] for row in rows)]


def test_the_walk_through_runs_and_its_gain_is_paired_by_seed():
    for name, code in re.findall(r"as `(\S+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        Path(name).write_text(code)
    command = shlex.split(re.search(r"```sh\n(.*)", PAGE)[1])
    done = subprocess.run(
        [sys.executable, "-m", *command, *SHORTER],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "to train: about" in done.stderr  # The process that times steps had the import too.
    assert labels(done.stdout) == labels(PAGE.partition("## Read the result")[0])

    top1, losses = {}, set()
    for run in sorted(Path("output/runs").glob("*/*/seed*")):
        combine, last = read_yaml(run / "config.yaml")["Arch"]["combine"], read_metrics(run)[-1]
        top1.setdefault(combine == "Max", []).append(100 * last["eval_top1"])
        losses.add(last["train_loss"])
    assert len(losses) == 6  # The part took effect, and so did the seeds.
    paired = stats.ttest_rel(top1[False], top1[True]).confidence_interval(0.95)
    como, lse = csv.DictReader(Path("output/lse/results.csv").read_text().splitlines())
    assert (como["variant"], como["gain"], lse["variant"]) == ("COMO", "", "COMO, LogSumExp")
    expected = [(sum(top1[False]) - sum(top1[True])) / 3, paired.low, paired.high]
    found = [float(lse[key]) for key in ("gain", "gain_low", "gain_high")]
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_other_parts_learn():
    Path("parts.py").write_text(re.search(r"```python\n(.*?)```", OTHER_PARTS, re.DOTALL)[1])
    line = re.search(r"```sh\n(.*?)```", OTHER_PARTS, re.DOTALL)[1].replace("\\\n", "")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", *shlex.split(line)], env=environment, check=True)
    assert "Focal: " in Path("output/parts/train.log").read_text()
    assert read_metrics("output/parts")[-1]["eval_top1"] > 0.9
