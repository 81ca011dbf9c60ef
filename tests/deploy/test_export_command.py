"""`export_model`: what it checks, what it refuses, and what it leaves alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from filelock import FileLock
from helpers import TINY

import ppcomo
from ppcomo.blueprints.registry import MODELS
from ppcomo.deploy import exporting
from ppcomo.deploy.folder import ExportFolder
from ppcomo.graph import folding

ONNX = ("--format", "onnx")
needs_bf16 = pytest.mark.skipif(
    not paddle.base.core.supports_bfloat16_fast_performance(), reason="needs bfloat16 instructions"
)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(it.relative_to(folder)): it.read_bytes() for it in files if it.suffix != ".lock"}


@pytest.fixture
def earlier(tiny_exports, tmp_path):
    """A Paddle export in the target folder, among files of the user's."""
    folder = shutil.copytree(tiny_exports["paddle"], tmp_path / "inference")
    (folder / "notes").mkdir()
    for name in ("inference.yml", "inference.py", "notes/inference.json"):
        (folder / name).write_text("mine")
    return folder


def test_another_format_replaces_the_export_and_nothing_else(on_tiny, earlier):
    assert on_tiny("export_model", *ONNX).json()["difference"] < 1e-4
    mine = ["inference.py", "inference.yml", str(Path("notes/inference.json"))]
    assert sorted(contents(earlier)) == sorted([*mine, "inference.onnx", "ppcomo.json"])
    assert ppcomo.Predictor(earlier).class_names == ["blue", "green", "red"]


@pytest.mark.parametrize("name", ["inference.onnx", "ppcomo.json"])
def test_a_strangers_file_is_never_overwritten(on_tiny, name):
    Path("inference").mkdir()
    Path("inference", name).write_text("mine")
    on_tiny("export_model", *ONNX).refused(name)
    assert contents("inference") == {name: b"mine"}


def test_a_wrong_export_fails_its_check_and_changes_nothing(on_tiny, earlier, monkeypatch):
    def fold_badly(model, shape, fold=folding.fold_batch_norms):
        fold(model, shape)
        model.stem[0].conv.bias.set_value(model.stem[0].conv.bias + 0.01)

    before = contents(earlier)
    monkeypatch.setattr(folding, "fold_batch_norms", fold_badly)
    result = on_tiny("export_model", *ONNX)
    assert result.status == 1
    assert "failed its check" in result.err
    assert contents(earlier) == before


@pytest.mark.parametrize("renames", range(3))
def test_a_crash_while_publishing_leaves_one_whole_export(on_tiny, earlier, monkeypatch, renames):
    left = [renames]

    def dying(move):
        def attempt(path, target):
            if ".partial" not in path.name:
                if not left[0]:
                    raise KeyboardInterrupt
                left[0] -= 1
            return move(path, target)

        return attempt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying(Path.rename))
        patch.setattr(Path, "replace", dying(Path.replace))
        assert on_tiny("export_model", *ONNX).status == 1
    predictor = ppcomo.Predictor(earlier)
    assert predictor.manifest.format == ("onnx" if renames else "paddle")
    assert predictor.predict(np.full((16, 16, 3), (200, 40, 40), np.uint8))[0]["class_ids"][0] == 2
    on_tiny("export_model", *ONNX).ok()
    assert len(contents(earlier)) == 5


@pytest.mark.parametrize("steps", range(6))
def test_what_a_crash_of_0_2_0_left_is_served_and_then_tidied(earlier, tiny_exports, steps):
    """That release moved the model in, removed the earlier one, and moved the manifest last."""
    ready = shutil.copytree(tiny_exports["onnx"], earlier / ".exported")
    (ready / ".export.lock").unlink(missing_ok=True)
    order = [
        "inference.onnx",
        "inference.json",
        "inference.pdmodel",
        "inference.pdiparams",
        "ppcomo.json",
    ]
    for name in order[:steps]:
        if (ready / name).exists():
            (ready / name).replace(earlier / name)
        else:
            (earlier / name).unlink()
    (earlier / ".exporting").mkdir()
    (earlier / ".exporting/inference.json").write_text("half")
    assert ppcomo.Predictor(earlier).manifest.format == "onnx"
    with ExportFolder(earlier).publishing("onnx") as draft:
        assert not contents(draft)
    mine = dict.fromkeys(
        ["inference.py", "inference.yml", str(Path("notes/inference.json"))], b"mine"
    )
    assert contents(earlier) == contents(tiny_exports["onnx"]) | mine


def test_two_exports_cannot_share_a_folder(on_tiny, earlier):
    with FileLock(earlier / ".export.lock"):
        on_tiny("export_model").refused("another process")


@pytest.mark.parametrize(
    ("model_format", "precision"),
    [
        pytest.param("paddle", "bf16", marks=needs_bf16),
        pytest.param("onnx", "bf16", marks=needs_bf16),
        ("onnx", "int8"),
    ],
)
def test_a_reduced_precision_reports_its_loss(on_tiny, pictures, model_format, precision):
    found = on_tiny("export_model", "--format", model_format, "--precision", precision).json()
    predictor = ppcomo.Predictor("inference")
    right = [
        Path(a["file_name"]).parent.name == a["label_names"][0] for a in predictor.predict(pictures)
    ]
    assert (found["top1"], found["images"], predictor.precision) == (np.mean(right), 12, precision)
    assert found["trained_top1"] == on_tiny("eval").json()["top1"]
    assert found["difference"] > 1e-4, "fp32 would be closer than this"


def test_too_large_a_loss_is_not_published(on_tiny, earlier, monkeypatch):
    def calibrate_on_grey(*_):
        yield np.full((2, 3, 16, 16), 1e4, np.float32)

    before = contents(earlier)
    monkeypatch.setattr(exporting, "_calibration", calibrate_on_grey)
    monkeypatch.setattr(exporting, "TOLERANCES", {"fp32": 1e-4, "int8": np.inf})
    result = on_tiny("export_model", *ONNX, "--precision", "int8")
    assert result.status == 1
    assert "--max-loss allows 1" in result.err
    assert contents(earlier) == before
    found = on_tiny("export_model", *ONNX, "--precision", "int8", "--max-loss", "100").json()
    assert found["top1_loss_points"] > 30


def test_fp32_needs_no_data_and_takes_pytorchs_weights(cli, on_tiny, tiny_run, pictures):
    twin = ppcomo.build_model("ResNet18_COMO", class_num=3, image_size=16, width=4, backend="torch")
    ppcomo.load_weights(twin, tiny_run / "latest")
    ppcomo.save_weights(twin, "twin.pt")
    on_a_gpu = {"Global.backend": "torch", "Global.device": "gpu", "AMP.use_amp": True}
    cli(
        "export_model", "-c", TINY, *ONNX, o={"Global.pretrained_model": "twin.pt", **on_a_gpu}
    ).ok()
    [answer] = ppcomo.Predictor("inference").predict(pictures[0])
    assert answer["scores"] == pytest.approx(
        on_tiny("infer", pictures[0]).json()["scores"], abs=1e-4
    )
    assert answer["label_names"] == []


def test_the_export_carries_infers_transforms_and_names(on_tiny, pictures):
    Path("names.txt").write_bytes("\ufeff0 sky, or sea\r\n\r\n2\t=1+1\r\n1 绿\r\n".encode())
    settings = {
        "Infer.transforms": "[ResizeImage: {size: [24, 20]}, NormalizeImage: {scale: 1/200}]",
        "Infer.PostProcess.class_id_map_file": "names.txt",
    }
    on_tiny("export_model", *ONNX, o=settings).ok()
    predictor, wanted = ppcomo.Predictor("inference"), on_tiny("infer", pictures[0], o=settings)
    assert predictor.image_shape == (3, 20, 24)
    assert predictor.class_names == ["sky, or sea", "绿", "=1+1"]
    [answer] = predictor.predict(pictures[0])
    assert answer == wanted.json() | {"scores": pytest.approx(wanted.json()["scores"], abs=1e-4)}


OWN_MODEL = """
import paddle, ppcomo
from paddle import nn

class Net(nn.Layer):
    def __init__(self, class_num):
        super().__init__()
        self.como = ppcomo.COMO(3, 8)
        self.rest = nn.Sequential(nn.Conv2D(8, 8, 3), nn.BatchNorm2D(8), nn.Hardswish())
        self.fc = nn.Linear(8, class_num)

    def forward(self, x):
        return self.fc({}(self.rest(self.como(x))).mean([2, 3]))

@ppcomo.register_model
def Own(class_num):
    return Net(class_num)
"""


@pytest.fixture
def export_own(cli, folders, monkeypatch):
    def run(function, *arguments):
        monkeypatch.setattr(MODELS, "_entries", dict(MODELS.entries))
        monkeypatch.setattr(MODELS, "_origins", dict(MODELS._origins))
        Path("own.py").write_text(OWN_MODEL.format(function))
        settings = {"Arch.name": "Own", "Arch.class_num": 3, "Global.pretrained_model": "own"}
        cli("export_model", "--import", "own.py", "-c", TINY, o=settings).refused("own")
        paddle.seed(0)
        ppcomo.save_weights(ppcomo.build_model("Own", class_num=3), "own.pdparams")
        return cli("export_model", "-c", TINY, *arguments, o=settings)

    return run


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("paddle.tanh", ()),
        ("paddle.tanh", (*ONNX, "--precision", "int8")),
        pytest.param("paddle.sin", (*ONNX, "--precision", "int8"), marks=pytest.mark.old_python),
    ],
)
def test_a_users_own_model_exports(export_own, function, arguments):
    assert json.loads(export_own(function, *arguments).ok().out)["difference"] < 0.05
    assert json.loads(Path("inference/ppcomo.json").read_text())["network"] == "Own"


@pytest.mark.old_python
def test_an_operator_that_onnx_lacks_is_refused(export_own):
    export_own("paddle.i0", *ONNX).refused("paddle2onnx cannot convert", "unsupported operators")


def test_mistakes_are_refused_before_anything_is_written(on_tiny):
    on_tiny("export_model", "--precision", "int8").refused("--format onnx")
    on_tiny("export_model", "--max-loss", "nan").refused("--max-loss")
    no_data = {"Global.data_dir": "nowhere"}
    on_tiny("export_model", *ONNX, "--precision", "int8", o=no_data).refused("nowhere")
    assert not Path("inference").exists()
    Path("file").touch()
    on_tiny("export_model", o={"Global.save_inference_dir": "file"}).refused("save_inference_dir")
