"""`ppcomo report`, on run folders whose figures are chosen here."""

import base64
import csv
import json
import re
from pathlib import Path

import pytest
import yaml
from scipy import stats

from ppcomo.config import load_config
from ppcomo.experiments import report
from ppcomo.experiments.published import TOP1
from ppcomo.weights.formats import write_pickle
from ppcomo.weights.record import Record

MIXUP = "DataLoader.Train.dataset.batch_transform_ops=[MixupOperator: {alpha: %s}]"


def write_run(model, top1, seed=0, *overrides, done=None, images=50_000, config="base/cifar100"):
    config = load_config(config, [f"Arch.name={model}", f"Global.seed={seed}", *overrides])
    folder = Path("runs", str(len(list(Path().glob("runs/*")))))
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config.to_tree()))
    (folder / "train.log").write_text(f"INFO: Cifar100: {images} images of 100 classes\n")
    last = done or config.Global.epochs
    lines = [
        {"epoch": epoch, "train_loss": 1 / epoch, "train_top1": 0.9, "eval_loss": 2.0}
        | {"eval_top1": top1 / 100 if epoch == last else 0.99, "images_per_second": 1000 + epoch}
        for epoch in range(1, last + 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def results(cli, monkeypatch):
    """The lines of results.csv for all the runs written. Plots are left out, for speed."""
    monkeypatch.setattr(report, "plots_of", lambda section: [])

    def read(*options):
        cli("report", "runs", *options).ok()
        return list(csv.DictReader(Path("output/report/results.csv").read_text().splitlines()))

    return read


def test_statistics_are_of_the_last_epoch_and_paired_by_seed(results):
    plain, como = [76.0, 77.5, 76.4], [79.1, 79.9, 79.6, 70.0]
    for seed in (2, 0, 1):
        write_run("ResNet34", plain[seed], seed)
    for seed, top1 in enumerate(como):
        write_run("ResNet34_COMO", top1, seed)
    baseline, row = results()
    interval = stats.ttest_rel(como[:3], plain).confidence_interval(0.95)
    expected = {
        "seeds": 4,
        "paired_seeds": 3,
        "top1": 77.15,
        "top1_deviation": stats.tstd(como),
        "gain": 2.9,
        "gain_low": interval.low,
        "gain_high": interval.high,
        "paper_top1": 79.50,
        "parameters": 24_254_628,
        "images_per_second": 1100.5,
    }
    assert {key: float(row[key]) for key in expected} == pytest.approx(expected, abs=1e-5)
    assert float(row["gflops"]) == pytest.approx(2.533, abs=5e-4)
    assert (row["comparable"], baseline["gain"], baseline["paper_top1"]) == ("True", "", "76.76")
    assert "77.15 ± 4.78" in Path("output/report/report.md").read_text()


def test_gains_on_another_baseline(cli, results):
    write_run("ResNet18", 70)
    write_run("ResNet18", 72, 0, "Arch.shortcut=avgpool")
    write_run("ResNet18_COMO", 72.5)
    gains = [row["gain"] for row in results("--baseline", "average-pool shortcut")]
    assert gains == ["-2.0", "", "0.5"]
    assert "gain on average-pool shortcut" in Path("output/report/report.html").read_text()
    cli("report", "runs", "--baseline", "average pool").refused("mean average-pool shortcut?")


def test_each_variant_meets_its_own_baseline_and_published_figure(results):
    write_run("VGG11", 70)
    write_run("VGG11_COMO", 69, 0, "Arch.split_norm=false")
    write_run("VGG11_COMO", 73, 0, "Arch.splits=4")
    write_run("VGG11", 72, 0, MIXUP % 1)
    write_run("VGG11_COMO", 72.5, 0, MIXUP % 1)
    write_run("VGG11_COMO", 60, 0, MIXUP % 0.2)
    rows = {row["variant"]: (row["gain"], row["gain_low"], row["paper_top1"]) for row in results()}
    assert rows == {
        "plain": ("", "", "69.92"),
        "COMO, no batch norm": ("-1.0", "", "69.49"),
        "COMO, 4 splits": ("3.0", "", ""),
        "plain, mixup": ("", "", "71.7"),
        "COMO, mixup": ("0.5", "", "72.81"),
        "COMO, mixup alpha=0.2": ("", "", ""),
    }


@pytest.mark.parametrize(
    ("overrides", "images", "comparable"),
    [
        (["Arch.width=16"], 50_000, False),
        (["Global.epochs=10"], 50_000, False),
        (["DataLoader.Eval.dataset.limit=100"], 50_000, False),
        (["Global.pretrained_model=other"], 50_000, False),
        (["EMA.decay=0.99"], 50_000, False),
        ([], 500, False),
        (["Global.backend=torch", "AMP.use_amp=true"], 50_000, True),
    ],
)
def test_runs_trained_otherwise_are_marked_and_never_paired(overrides, images, comparable, results):
    write_run("ResNet18", 75)
    write_run("ResNet18_COMO", 60, 0, *overrides, images=images)
    plain, como = results()
    assert (plain["comparable"], como["comparable"], como["gain"]) == ("True", str(comparable), "")
    assert "epochs" not in plain["settings"]
    assert (overrides or ["training images=500"])[0].partition("=")[0] in como["settings"]
    for name in ("report.md", "report.html"):
        assert ("Not comparable" in Path("output/report", name).read_text()) != comparable


def test_runs_on_other_images_are_never_paired(results):
    for model, data in {"VGG11": [1, 2], "VGG11_COMO": [3, 2]}.items():
        write_pickle(write_run(model, 70) / "latest.pdstates", {"data": data}, Record())
    assert [row["gain"] for row in results()] == ["", ""]


def test_unfinished_and_repeated_runs_are_left_out(cli, results):
    unfinished = write_run("VGG11", 10, 1, done=7)
    cli("report", "runs").refused("7 of 200 epochs", "nothing to report")
    write_run("VGG11", 70)
    write_run("VGG11", 70)
    assert [(row["seeds"], row["top1"]) for row in results()] == [("1", "70.0")]
    (unfinished / "metrics.jsonl").write_text('\n{"epoch": 1, "train_')
    cli("report", "runs").refused("metrics.jsonl, line 2")
    cli("report", "nowhere").refused("nowhere holds no run")


def test_the_page_is_self_contained_and_text_stays_text(cli):
    odd = ["Global.epochs=2", "Global.pretrained_model=<b>$^$</b>"]
    for model, top1 in {"VGG11": 70, "VGG11_COMO": 71}.items():
        write_run(model, top1, 0, *odd)
    cli("report", "runs", "--title", "<script>x</script>", "--output", "here").ok()
    page, markdown = Path("here/report.html").read_text(), Path("here/report.md").read_text()
    assert "<script>" not in page and "<b>" not in page and "&lt;b&gt;" in page
    assert not re.search(r"(?<!\\)<", markdown)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    embedded = [base64.b64decode(data) for data in re.findall(r'base64,([^"]*)', page)]
    linked = [Path("here", name).read_bytes() for name in re.findall(r"\((plots/.*)\)", markdown)]
    assert embedded == linked and len(linked) == 4
    assert all(b"VGG11" in plot and b"COMO" in plot for plot in linked)


def test_published_figures_are_in_their_columns():
    assert len(TOP1) == 4 * 5 + 3 * 4 + 3 + 12 + 8 * 12
    assert TOP1["Cifar100", "ResNeXt101", "plain, mixup"] == 80.00
    assert TOP1["Caltech30", "VGG19", "COMO"] == 37.77
    assert TOP1["Caltech60", "ResNet101", "COMO"] == 67.07
    assert TOP1["Cub200", "ResNet18", "plain"] == 51.42
