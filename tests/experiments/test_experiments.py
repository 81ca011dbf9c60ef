"""The shipped configs and experiments, and how `reproduce` plans and shares their runs."""

import csv
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, read_metrics, write_folders
from miniatures import MINIATURES, write_miniature

from ppcomo import UserError, list_models
from ppcomo.cli.commands.reproduce import duration
from ppcomo.config import load_config
from ppcomo.engine.trainer import train
from ppcomo.experiments import eta, jobs, queue, report, variants
from ppcomo.experiments.experiment import find_experiment, load_configs, small_scale
from ppcomo.experiments.finisher import FINISHERS, Finisher
from ppcomo.experiments.published import TOP1

CONFIGS = ROOT / "configs"
SMALL = {
    "Global.epochs": 1,
    "Global.use_visualdl": False,
    "Arch.width": 4,
    **{f"DataLoader.{split}.dataset.limit": 8 for split in ("Train", "Eval")},
}
QUEUE = f"runs:\n  - {{configs: '{TINY}', models: [VGG11, VGG11_COMO]}}\n"


def configs_of(name, *overrides, **choice):
    return load_configs(find_experiment(name), overrides, **choice)


def cells_of(configs):
    return [(variants.dataset(it), variants.family(it), variants.variant(it)) for it in configs]


@pytest.fixture
def trained(monkeypatch):
    """The configs that get trained. They run in this process, untimed and unplotted, for speed."""
    configs = []

    def train_here(config, *_):
        configs.append(config)
        try:
            train(config)
        except UserError as error:
            return queue.Exit(2, str(error))
        return queue.Exit(0, "")

    monkeypatch.setattr(queue, "train_in_subprocess", train_here)
    monkeypatch.setattr(eta, "measure_speeds", lambda configs: dict.fromkeys(configs, 1.0))
    monkeypatch.setattr(report, "plots_of", lambda section: [])
    return configs


@pytest.fixture
def two_runs(folders):
    Path("mine.yaml").write_text(QUEUE)


def test_every_shipped_config_validates():
    for path in CONFIGS.rglob("*.yaml"):
        if path.parent.name not in ("base", "experiments"):
            config = load_config(path)
            assert path.parent != CONFIGS or config.Arch.name == path.stem
    ours = {
        name
        for pattern in ("VGG*", "*ResNe*", "*ception*", "WRN*")
        for name in list_models(pattern)
    }
    assert len(ours & {path.stem for path in CONFIGS.glob("*.yaml")}) == 37


def test_every_experiment_validates_and_the_tables_cover_the_paper():
    cells = {it.stem: cells_of(configs_of(it.stem)) for it in CONFIGS.glob("experiments/*.yaml")}
    tables = {cell for name in ("table3", "table4", "table5", "table6") for cell in cells[name]}
    extras = {("Cifar100", "WRN_28_10", "plain"), ("Cifar100", "ResNet101", "plain, mixup")}
    assert tables == TOP1.keys() | extras
    first = [(network, variant) for _, network, variant in cells["gpu"][:4]]
    assert first == [(net, it) for net in ("ResNet34", "ResNet18") for it in ("COMO", "plain")]
    assert set(cells["gpu"]) >= {*cells["controls"], *cells["table3"]}


def test_controls_at_the_small_scale_are_variants_of_cifar100_small():
    configs = configs_of("controls", *small_scale())
    assert [config.Global.seed for config in configs] == [0] * 11 + [1] * 11 + [2] * 11
    assert [variants.variant(config) for config in configs[:11]] == [
        *("plain", "average-pool shortcut", "one 3x3 split", "COMO", "COMO, 4 splits"),
        *("pooled COMO, 1x1 splits", "pooled COMO, 3x3 splits"),
        *("plain", "COMO", "COMO, no batch norm", "COMO, every layer"),
    ]
    small = load_config("cifar100_small")
    assert configs[3].updated({"Arch.class_num": 100}) == small


def test_an_arch_override_goes_to_the_networks_that_have_the_option():
    configs = configs_of("fig5", "Arch.splits=3", models=["vgg*"])
    assert [variants.variant(config) for config in configs] == ["plain", "COMO, 3 splits"]


def run_end_to_end(cli, name, data, rows, *arguments):
    smaller = {"Global.image_shape": [3, 72, 72]} if name == "table4" else {}
    options = SMALL | smaller | {"Global.data_dir": data}
    if name == "table4":
        for config in MINIATURES:
            write_miniature(config, data)
    result = cli("reproduce", name, "--seeds", 0, *arguments, o=options)
    assert result.json() == {"finished": rows, "failed": 0, "left": 0}
    table = list(csv.DictReader(Path(f"output/{name}/results.csv").read_text().splitlines()))
    assert len(table) == rows
    assert all(row["comparable"] == "False" for row in table)
    unpaired = [row for row in table if row["model"].endswith("_COMO") and not row["gain"]]
    recipes = ["COMO, cutmix alpha=1.0 prob=0.5"]
    recipes += ["COMO, mixup alpha=0.8 prob=0.3 or cutmix alpha=1.0 prob=0.5"]
    assert [row["variant"] for row in unpaired] == (recipes if rows > 4 and name == "gpu" else [])


# Each with its number of runs in all, and of one network.
EXPERIMENTS = {
    "table3": (28, 2),
    "table4": (96, 12),
    "table5": (12, 3),
    "table6": (17, 2),
    "fig5": (4, 2),
    "fig8a": (12, 3),
    "fig8b": (20, 4),
    "controls": (11, 4),
    "gpu": (37, 4),
}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiment_end_to_end(name, whole, cli, trained, request, tmp_path):
    data = tmp_path / "data" if name == "table4" else request.getfixturevalue("cifar100")
    every, one = EXPERIMENTS[name]
    run_end_to_end(cli, name, data, *([every] if whole else [one, "--models", "VGG13"]))


def test_experiments_share_identical_runs_and_no_others(cli, trained, two_runs):
    once = {"Global.epochs": 1}
    cli("reproduce", "mine.yaml", o=once).ok()
    Path("other.yaml").write_text(QUEUE.replace("VGG11, ", "ResNet18, ") + "seeds: 0")
    free = {"Global.print_batch_step": 3, "Arch.class_num": 3, "Arch.splits": 2}
    assert cli("reproduce", "other.yaml", o=once | free).json()["finished"] == 2
    assert [config.Arch.name for config in trained] == ["VGG11", "VGG11_COMO", "ResNet18"]

    shutil.move("data", "moved data")
    shutil.move("output", "moved output")
    moved = once | {"Global.data_dir": "moved data", "Global.output_dir": "moved output"}
    assert "0 of 2 runs to train" in cli("reproduce", "mine.yaml", o=moved).ok().err
    assert Path("moved output/other/report.html").exists()

    for change in ({"Optimizer.momentum": 0.5}, {"Global.seed": 1}, {"Global.epochs": 2}):
        assert "2 of 2 runs" in cli("reproduce", "mine.yaml", "--dry-run", o=moved | change).out
    shutil.rmtree("moved data")
    write_folders(Path("moved data"), train=15)
    assert "2 of 2 runs" in cli("reproduce", "mine.yaml", "--dry-run", o=moved).out


def test_new_runs_follow_the_defaults_of_a_stored_baseline(cli, trained, two_runs):
    once, as_in_0_2 = {"Global.epochs": 1}, {"Global.precise_bn": False}
    Path("first.yaml").write_text(QUEUE.replace(", VGG11_COMO", ""))
    cli("reproduce", "first.yaml", o=once | as_in_0_2).ok()
    for _ in range(2):
        assert cli("reproduce", "mine.yaml", o=once).ok().out.count("gain on plain") == 1
    assert [config.Global.precise_bn for config in trained] == [False, False]


def test_settings_added_since_leave_the_names_of_stored_runs_alone(monkeypatch):
    monkeypatch.setattr(jobs, "code_of", lambda config: {})
    small = ["Global.epochs=1", "Arch.width=4", "Global.seed=1"]
    models = ["Arch.name=ResNet18", "Arch.name=ResNet18_COMO"]
    planned = jobs.plan([load_config("digits", [it, *small]) for it in models], Path("runs"))
    assert [job.config.output_dir.name for job in planned] == ["seed1-56757002", "seed1-2fdcde60"]


def test_the_estimate_is_the_work_left_at_the_measured_speed(cli, trained, two_runs):
    plan = cli("reproduce", "mine.yaml", "--dry-run", "--seeds", "0,1", o={"Global.epochs": 100})
    # 400 epochs of 48 images at one a second, and a tenth more.
    assert "4 of 4 runs to train: about 5.9 h" in plan.ok().out
    assert not trained and not Path("output").exists()


def test_a_damaged_metrics_file_is_not_taken_for_a_finished_run(cli, trained, two_runs):
    cli("reproduce", "mine.yaml", o={"Global.epochs": 1}).ok()
    assert len(read_metrics(trained[0].output_dir)) == 1
    (trained[0].output_dir / "metrics.jsonl").write_text("{")
    result = cli("reproduce", "mine.yaml", o={"Global.epochs": 1})
    assert result.status and "metrics.jsonl" in result.err


def test_missing_data_is_left_out_or_tried_once(cli, trained, tmp_path):
    offline = SMALL | {f"DataLoader.{it}.dataset.download": False for it in ("Train", "Eval")}
    skipping = offline | {"skip_missing_data": True}
    command = ["reproduce", "table4", "--models", "VGG13", "--datasets", "cub200", "Food101"]
    command += ["-o", "Global.image_shape=[3, 72, 72]"]
    cli(*command, o=skipping).refused("none of the data sets")
    write_miniature("cub200", tmp_path / "data")
    result = cli(*command, o=skipping)
    assert result.json()["finished"] == 2 and "Leaving out Food101" in result.err
    result = cli(*command, o=offline)
    result.refused("food-101.tar.gz")
    assert '"finished": 2, "failed": 2' in result.out and len(trained) == 3


def test_a_finishing_step_is_found_by_name_and_checked_first(cli, trained, two_runs, monkeypatch):
    class Names(Finisher):
        file: str = ""

        def check(self):
            if not self.file:
                raise UserError("give finish.file")

        def __call__(self, runs, folder):
            (folder / self.file).write_text(" ".join(run.config.Arch.name for run in runs))

    monkeypatch.setitem(FINISHERS.entries, "Names", Names)
    Path("mine.yaml").write_text(QUEUE + "finish: Names")
    cli("reproduce", "mine.yaml").refused("give finish.file")
    assert not trained
    cli("reproduce", "mine.yaml", o={"finish.file": "names", "Global.epochs": 1}).ok()
    assert Path("output/mine/names").read_text() == "VGG11 VGG11_COMO"


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (None, ["tabel3"], ["Did you mean table3?"]),
        (None, ["fig5", "--models", "ResNet43"], ["Did you mean ResNet34?"]),
        (None, ["fig5", "-o", "Global.epocs=1"], ["Did you mean epochs?"]),
        (None, ["fig5", "-o", "Arch.split=1"], ["Arch.split"]),
        (None, ["fig5", "-o", "Arch.name=VGG11"], ["--models"]),
        (None, ["fig5", "--seeds", "1", "-o", "Global.seed=2"], ["not both"]),
        ("Arch: {name: VGG11}", [], ["runs:"]),
        ("runs: [{model: VGG11}]", [], ["Did you mean models?"]),
        ("runs: [{models: VGG12}]", [], ["VGG12"]),
        ("runs: [{models: VGG11}]\nfinish: Reprot", [], ["Did you mean Report?"]),
        (None, ["fig5", "-o", "finish.baseline=COMMO"], ["finish.baseline", "mean COMO?"]),
        ("runs: [{experiment: bad.yaml}]", [], ["include each other"]),
        ("runs: [{experiment: fig5, models: VGG11}]", [], ["its own"]),
        (f"runs: [{{models: VGG11}}]\nseeds: {list(range(2001))}", [], ["more than 2,000 runs"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_refused_before_any_work(text, arguments, words, cli, trained):
    Path("bad.yaml").write_text(text or "")
    cli("reproduce", *(arguments or ["bad.yaml"])).refused(*words)
    assert not trained


def test_durations():
    given = ["90", "45m", "1h30m", "1.5 h", "10min", "2D"]
    assert [duration(text) for text in given] == [90, 2700, 5400, 5400, 600, 172_800]
    for text in ["", "soon", "-5", "1:30", "500ms", "2 months"]:
        with pytest.raises(ValueError):
            duration(text)
