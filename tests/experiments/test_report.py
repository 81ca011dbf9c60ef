"""`ppcomo report`, on run folders whose figures are chosen here."""

import base64
import csv
import itertools
import json
import re
from pathlib import Path

import pytest
import yaml
from helpers import TINY
from scipy import stats

from ppcomo.blueprints.activations import ACTIVATIONS
from ppcomo.blueprints.combinations import COMBINATIONS
from ppcomo.config import load_config
from ppcomo.engine.code import code_of
from ppcomo.engine.trainer import train
from ppcomo.experiments import queue, report
from ppcomo.experiments.experiment import find_experiment, load_configs
from ppcomo.experiments.finishers.report import Report
from ppcomo.experiments.published import TOP1
from ppcomo.experiments.report import plots
from ppcomo.experiments.runs import Run
from ppcomo.experiments.variants import variant
from ppcomo.loss import LOSSES
from ppcomo.optimizer import OPTIMIZERS
from ppcomo.utils import user_code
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


OWN_PARTS = """
from ppcomo.blueprints.activations import ACTIVATIONS, Activation
from ppcomo.blueprints.combinations import COMBINATIONS, Combination
from ppcomo.loss import LOSSES, Loss
from ppcomo.optimizer import OPTIMIZERS, Optimizer

@LOSSES.register
class FocalLoss(Loss):
    gamma: float = 2.0

    def __call__(self, logits, targets, xp):
        log_p = xp.log_softmax(logits)
        return -targets * (1 - xp.exp(log_p)) ** self.gamma * log_p

@OPTIMIZERS.register
class Sign(Optimizer):
    scale: float = 1.0

    def update(self, parameter, lr, xp):
        return lr * self.scale * xp.sign(parameter.weight.grad)

@ACTIVATIONS.register
class LeakyReLU(Activation):
    slope: float = 0.1

    def __call__(self, x, xp):
        return xp.maximum(x, self.slope * x)

@COMBINATIONS.register
class Mean(Combination):
    scale: float = 1.0

    def __call__(self, splits, xp):
        return self.scale * sum(splits) / len(splits)
"""
FOCAL, SIGN = "Loss.Train=[FocalLoss]", "Optimizer.name=Sign"
LEAKY, MEAN = "Arch.activation=LeakyReLU", "Arch.combine=Mean"


@pytest.fixture
def forget_parts(monkeypatch):
    """A function after which the registries and imports are as in a new process."""
    registries = [ACTIVATIONS, COMBINATIONS, LOSSES, OPTIMIZERS]
    ours = [(it, dict(it.entries), dict(it._origins)) for it in registries]
    for _, entries, _ in ours:  # Other tests' parts may have the same names.
        for name in [k for k, it in entries.items() if not it.__module__.startswith("ppcomo.")]:
            del entries[name]

    def forget():
        for registry, entries, origins in ours:
            monkeypatch.setattr(registry, "_entries", dict(entries))
            monkeypatch.setattr(registry, "_origins", dict(origins))
        user_code.imported.clear()
        user_code.sources.clear()

    forget()
    return forget


@pytest.fixture
def own_parts(forget_parts):
    Path("parts.py").write_text(OWN_PARTS)
    user_code.import_file(Path("parts.py"))


def with_code(folder, code):
    write_pickle(folder / "latest.pdstates", {"data": [1, 2], "code": code}, Record())


def gains(rows):
    return [(row["variant"], row["gain"]) for row in rows]


def count_tables():
    return Path("output/report/report.md").read_text().count("\n## ")


@pytest.mark.parametrize(
    ("first", "second", "labels"),
    [
        (
            [FOCAL, "Loss.Eval=[FocalLoss]"],
            ["Loss.Train=[FocalLoss: {gamma: 1}]"],
            ["FocalLoss", "FocalLoss gamma=1.0"],
        ),
        ([SIGN], [SIGN, "Optimizer.scale=2"], ["Sign", "Sign scale=2.0"]),
        (
            [SIGN, "Optimizer.lr.learning_rate=0.001"],
            [SIGN, "Optimizer.regularizer=null"],
            ["Sign (lr.learning_rate=0.001)", "Sign (regularizer=None)"],
        ),
        (
            [LEAKY],
            ["Arch.activation={name: LeakyReLU, slope: 0.2}"],
            ["LeakyReLU", "LeakyReLU slope=0.2"],
        ),
        ([MEAN], ["Arch.combine={name: Mean, scale: 2}"], ["Mean", "Mean scale=2.0"]),
        (
            ["Optimizer.clip_norm=1"],
            ["Optimizer.clip_global_norm=5"],
            ["clip_norm=1.0", "clip_global_norm=5.0"],
        ),
        ([FOCAL], [SIGN, FOCAL, LEAKY, MEAN], ["FocalLoss", "Mean, LeakyReLU, FocalLoss, Sign"]),
    ],
    ids=["loss", "optimiser", "its rate", "activation", "combination", "clipping", "all"],
)
def test_a_replaced_part_is_a_row_beside_its_baseline(first, second, labels, own_parts, results):
    base, scores = [76.0, 77.5, 76.4], [[77.1, 77.9, 77.6], [75.0, 77.4, 75.9]]
    for seed in range(3):
        for overrides, top1 in [(second, scores[1]), (first, scores[0]), ([], base)]:
            folder = write_run("ResNet18_COMO", top1[seed], seed, *overrides)
            with_code(folder, code_of(load_config(folder)))
    rows = {row["variant"]: row for row in results("--baseline", "COMO")}
    assert count_tables() == 1 and len(rows) == 3
    assert (rows["COMO"]["gain"], rows["COMO"]["paper_top1"]) == ("", "78.4")
    for label, top1 in zip(labels, scores, strict=True):
        row, interval = rows[f"COMO, {label}"], stats.ttest_rel(top1, base).confidence_interval()
        found = [float(row[key]) for key in ("gain", "gain_low", "gain_high")]
        assert found == pytest.approx([sum(interval) / 2, *interval], abs=1e-5)
        assert (row["paper_top1"], row["settings"]) == ("", "")
    for name in labels:
        rows = {row["variant"]: row for row in results("--baseline", f"COMO, {name}")}
        assert rows["COMO"]["paired_seeds"] == "3" and not rows[f"COMO, {name}"]["gain"]


@pytest.mark.parametrize(
    ("override", "label"), [(FOCAL, "FocalLoss"), (SIGN, "Sign"), (LEAKY, "LeakyReLU")]
)
def test_a_part_that_all_runs_have_leaves_the_gain_of_como(override, label, own_parts, results):
    write_run("VGG11", 70, 0, override)
    write_run("VGG11_COMO", 72, 0, override)
    assert gains(results()) == [(f"plain, {label}", ""), (f"COMO, {label}", "2.0")]
    write_run("VGG11", 69)
    assert gains(results()) == [
        ("plain", ""),
        (f"plain, {label}", "1.0"),
        (f"COMO, {label}", "3.0"),
    ]


def test_an_optimiser_meets_each_recipe_that_differs_in_nothing_else(own_parts, results):
    write_run("VGG11", 70)
    write_run("VGG11", 71, 0, "Optimizer.name=AdamW")
    write_run("VGG11", 60, 0, "Global.epochs=10")
    write_run("VGG13", 50, 0, "Optimizer.name=Adam")
    write_run("VGG11", 74, 0, SIGN)
    assert [it for it in gains(results()) if it[1]] == [
        ("plain, Sign", "4.0"),
        ("plain, Sign", "3.0"),
    ]
    assert count_tables() == 4


def test_each_version_of_a_part_is_a_row_but_another_operator_is_not(cli, own_parts, results):
    with_code(write_run("VGG11_COMO", 70), {})
    with_code(write_run("VGG11_COMO", 71, 0, MEAN), {"parts.py": "1" * 16})
    with_code(write_run("VGG11_COMO", 72, 0, MEAN), {"parts.py": "2" * 16})
    with_code(write_run("VGG11_COMO", 73, 0, MEAN), {"parts.py": "2" * 16, "arch/como.py": "3"})
    assert gains(results("--baseline", "COMO")) == [
        ("COMO", ""),
        ("COMO, Mean (parts.py 11111111)", "1.0"),
        ("COMO, Mean (parts.py 22222222)", "2.0"),
        ("COMO, Mean", ""),
    ]
    cli("report", "runs", "--baseline", "COMO, Mean").refused("11111111) or COMO, Mean (parts.py 2")


@pytest.mark.parametrize("override", [FOCAL, SIGN, LEAKY, MEAN])
def test_a_missing_import_is_named(override, cli, own_parts, forget_parts):
    write_run("VGG11_COMO", 70, 0, override)
    forget_parts()
    name = override.partition("=")[2].strip("[]")
    cli("report", "runs").refused(name, "--import")
    cli("reproduce", "fig5", "-o", override).refused(name, "--import")


def test_reproduce_trains_each_variant_once_and_again_after_an_edit(
    cli, folders, forget_parts, monkeypatch
):
    monkeypatch.setattr(report, "plots_of", lambda section: [])
    monkeypatch.setattr(
        queue, "train_in_subprocess", lambda it, *_: (train(it), queue.Exit(0, ""))[1]
    )
    changes = [{}, {"Loss.Train": ["FocalLoss"]}, {"Optimizer": {"name": "Sign", "scale": 0.1}}]
    changes += [{"Arch.activation": {"name": "LeakyReLU", "slope": 0.2}}]
    runs = [{"configs": str(TINY), "set": {"Global.epochs": 1, **it}} for it in changes]
    Path("mine.yaml").write_text(json.dumps({"runs": runs, "finish": {"baseline": "COMO"}}))

    def reproduce(source, *options):
        forget_parts()
        Path("parts.py").write_text(source)
        return cli("reproduce", "mine.yaml", "--import=parts.py", "--time-limit=59", *options).ok()

    assert reproduce(OWN_PARTS).json()["finished"] == 4
    rows = list(csv.DictReader(Path("output/mine/results.csv").read_text().splitlines()))
    assert [(row["variant"], row["paired_seeds"]) for row in rows if row["gain"]] == [
        (f"COMO, {label}", "1") for label in ("LeakyReLU slope=0.2", "FocalLoss", "Sign scale=0.1")
    ]
    assert "0 of 4 runs" in reproduce(OWN_PARTS + "# A comment.", "--dry-run").out
    assert "3 of 4 runs" in reproduce(OWN_PARTS.replace("1 - xp", "2 - xp"), "--dry-run").out


def test_plots_suit_variants_of_one_size_and_with_long_labels(cli, own_parts, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "to_svg", lambda figure: figures.append(figure) or b"")
    for rate, seed in itertools.product([0.1, 0.01, 0.001, 0.0001], [0, 1]):
        parts = [SIGN, FOCAL, LEAKY, f"Optimizer.lr.learning_rate={rate}"]
        write_run("ResNet18_COMO", 70 + seed, seed, "Global.epochs=2", *parts)
    cli("report", "runs").ok()
    low, high = figures[0].axes[0].get_xlim()
    assert low < 14 and high > 15  # Millions of parameters.
    boxes = [(it.legends[0].get_window_extent(), it.bbox) for it in figures if it.legends]
    assert len(boxes) == 3 and all(legend.width <= figure.width for legend, figure in boxes)


def test_a_setting_of_the_combination_goes_only_to_como_networks(own_parts):
    configs = load_configs(
        find_experiment("fig5"), ["Arch.combine.name=Mean", "Arch.combine.scale=2"], models=["VGG*"]
    )
    assert list(map(variant, configs)) == ["plain", "COMO, Mean scale=2.0"]


def test_a_report_does_without_a_baseline_that_has_not_finished_yet(monkeypatch):
    monkeypatch.setattr(report, "plots_of", lambda section: [])
    runs = [Run.read(write_run("VGG11_COMO", 70))]
    Report(baseline="COMO, 4 splits")(runs, Path("here"))
    assert "gain on plain" in Path("here/report.md").read_text()


def test_a_run_whose_part_is_not_imported_is_left_out(cli):
    write_run("VGG11", 60), write_run("VGG11_COMO", 61)
    config = Path("runs/1/config.yaml")
    config.write_text(config.read_text().replace("combine: Max", "combine: Gone"))
    assert "Gone is not a known combination" in cli("report", "runs").ok().err
    cli("report", "runs/1").refused("Gone", "--import")
