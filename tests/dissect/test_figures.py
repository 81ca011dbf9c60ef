import json
import re

import pytest
from concept_sets import random_samples, read_records, write_set
from helpers import TINY

from ppcomo.benchmark import dissection
from ppcomo.benchmark.timing import BenchmarkOptions

QUICK = {"Global.epochs": 1, "Arch.width": 4, "Global.use_visualdl": False}


def reproduce(cli, figure, **overrides):
    return cli("reproduce", figure, "--models", "ResNet18", o=QUICK | overrides)


def test_fig7_asks_for_concepts_before_it_trains(cli, tmp_path):
    reproduce(cli, "fig7").refused("-o finish.concepts=DIR")
    reproduce(cli, "fig6", **{"finish.concepts": "nowhere"}).refused("is not a concept set")
    assert not (tmp_path / "output").exists()


def test_both_figures_are_drawn_from_the_same_runs_of_the_data_at_hand(cli, cifar100, tmp_path):
    data = {"Global.data_dir": cifar100}
    result = reproduce(cli, "fig6", **data)
    assert result.json() == {"finished": 2, "failed": 0, "left": 0}
    assert "Leaving out Food101" in result.err
    rows = read_records("output/fig6/comparison.csv")
    assert [row["network"] for row in rows] == ["ResNet18", "ResNet18_COMO"]
    assert all(0 < float(row["covered"]) < 1 for row in rows)

    write_set(tmp_path / "data/broden1_224", random_samples(8))
    result = reproduce(cli, "fig7", **data).ok()
    assert "0 of 2 runs to train" in result.err
    summaries = [json.loads(line) for line in result.out.splitlines()[:-1]]
    rows = read_records("output/fig7/comparison.csv")
    assert [int(row["object"]) for row in rows] == [it["categories"]["object"] for it in summaries]
    assert "Trained on CIFAR-100" in (tmp_path / "output/fig7/index.html").read_text()
    assert (tmp_path / "output/fig7/1-concepts.svg").exists()


def test_real_masks_are_read_as_their_makers_counted_them(cli, shared, tiny_run):
    from ppcomo.dissect.broden import Broden

    broden = Broden.read(shared / "camvid_broden")
    present = [set(broden.labels(n).pixels.ravel().tolist()) for n in range(len(broden.entries))]
    published = [int(row["frequency"]) for row in read_records(broden.folder / "label.csv")]
    assert [sum(place in it for it in present) for place in range(11)] == published
    arguments = ["--concepts", broden.folder, "--output", "out", "--show", 1]
    weights = {"Global.pretrained_model": tiny_run / "best_model"}
    assert cli("dissect", "-c", TINY, *arguments, o=weights).json()["images"] == 301


@pytest.mark.full
def test_the_benchmark_finds_that_memory_stays_level(monkeypatch):
    monkeypatch.setattr(dissection, "IMAGES", 32)
    table = dissection.dissection(BenchmarkOptions(rounds=1))
    once, tenfold = map(float, re.findall(r"([\d.]+) GB", table))
    assert tenfold < min(2, 1.1 * once)
