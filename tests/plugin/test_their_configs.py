"""PaddleClas's configs in our engine."""

import logging
import math
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import TINY, write_folders
from paddleclas_sources import CHECKOUT, needs_checkout

from ppcomo import UserError
from ppcomo.config import Config, load_config
from ppcomo.utils.settings import validate

STYLE = Path(__file__).with_name("cifar100_folders.yaml")
FOLDERS = (
    "ImageNet/ResNet",
    "ImageNet/VGG",
    "ImageNet/SENet",
    "ImageNet/DataAugment",
    "quick_start",
)
REFUSED = {
    "ResNet18_dbb": "PCALighting",
    "ResNet50_amp_O1": "use_dali",
    "ResNet50_amp_O1_ultra": "image_channel",
    "ResNet50_amp_O2_ultra": "image_channel",
    "ResNet50_ampo2_ultra": "use_dali",
    "ResNet50_fp32_ultra": "use_dali",
    "SE_ResNeXt101_32x4d_amp_O2_ultra": "image_channel",
    "ResNet50_GridMask": "GridMask",
    "ResNet50_HideAndSeek": "HideAndSeek",
    "MobileNetV1_retrieval": "retrieval",
    "VGG19_CIFAR10_DeepHash": "feature_",
    "MobileNetV1_multilabel": "use_multilabel",
    "R50_vd_distill_MV3_large_x1_0_CIFAR100": "DistillationCELoss",
}
THEIRS = sorted(
    path for it in FOLDERS if CHECKOUT for path in (CHECKOUT / "ppcls/configs" / it).rglob("*.yaml")
)


@pytest.fixture(scope="module")
def list_file(tmp_path_factory):
    root = write_folders(tmp_path_factory.mktemp("listed"), train=1, test=0, size=40)
    images = sorted(root.rglob("*.png"))
    lines = [f"{path.relative_to(root)} {label}\n" for label, path in enumerate(images)]
    (root / "list.txt").write_text("".join(lines))
    return root / "list.txt"


@needs_checkout
@pytest.mark.parametrize("path", THEIRS, ids=lambda path: path.stem)
def test_a_config_takes_a_step_or_is_refused_by_name(path, list_file, cli):
    changes = {"Arch.name": "ResNet18_COMO", "Arch.width": 2, "Global.device": "cpu"}
    changes |= {"Global.epochs": 1}
    if reason := "ARCHITECTURE" if "kunlun" in path.stem else REFUSED.get(path.stem):
        cli("train", "-c", path, o=changes).refused(
            "is not a setting" if "kunlun" in path.stem else reason
        )
        return
    for split in ("Train", "Eval"):
        changes[f"DataLoader.{split}.dataset.image_root"] = list_file.parent
        changes[f"DataLoader.{split}.dataset.cls_label_path"] = list_file
    result = cli("train", "-c", path, o=changes)
    assert math.isfinite(result.json()["train_loss"])
    assert "overrides decay_epochs" not in result.err
    tree = yaml.safe_load(Path("output/config.yaml").read_text())
    assert load_config("output/config.yaml").to_tree() == tree
    shutil.rmtree("output")


def test_every_new_setting_survives_the_saved_config():
    transforms = (
        "[AutoAugment, {RandAugment: {magnitude: 9}}, {ColorJitter: {hue: 0.1, contrast: 2}},"
        "{Cutout: {fill_value: none}}, {Pad_paddle_vision: {padding: [1, 2], fill: [1, 2, 3]}},"
        "NormalizeImage, {RandomErasing: {sh: 1.0/3.0}}]"
    )
    mixing = "[{OpSampler: {CutmixOperator: {alpha: 1, prob: 0.5}}}, CutmixOperator]"
    config = load_config(
        STYLE,
        [
            f"DataLoader.Train.dataset.transform_ops={transforms}",
            f"DataLoader.Train.dataset.batch_transform_ops={mixing}",
            "Optimizer.lr={name: Piecewise, learning_rate: 1, decay_epochs: [3], values: [1, 2]}",
            "Arch.pretrained=start",
            "AMP={level: O2, use_amp: False}",
        ],
    )
    assert validate(Config, yaml.safe_load(yaml.safe_dump(config.to_tree()))) == config


def test_arch_pretrained(tmp_path, caplog, monkeypatch):
    def start(*overrides, config=STYLE):
        return load_config(config, overrides).Global.pretrained_model

    assert start("Arch.pretrained=False", "Arch.data_format=NCHW") is None
    assert start("Arch.pretrained=a") == tmp_path / "a"
    assert start("Arch.pretrained=True", "Global.pretrained_model=b") == tmp_path / "b"
    with pytest.raises(UserError, match=r"Arch\.pretrained asks for published weights"):
        start("Arch.pretrained=True")

    monkeypatch.setattr(logging.getLogger("ppcomo"), "propagate", True)
    (tmp_path / "a.yaml").write_text("Arch: {name: MobileNetV1, pretrained: True}")
    assert start("Arch.name=VGG11_COMO", config="a.yaml") is None
    assert "Arch.pretrained is left behind" in caplog.text


def test_an_amp_section_without_use_amp_is_on_as_in_paddleclas():
    assert load_config(STYLE, ["AMP={scale_loss: 128.0, level: O1}"]).AMP.use_amp
    assert not load_config(STYLE, ["AMP={scale_loss: 128.0, use_amp: False}"]).AMP.use_amp
    assert not load_config(STYLE, ["AMP.dtype=float16"]).AMP.use_amp


def test_piecewise_does_not_take_over_another_schedules_rate():
    overrides = ["name=Piecewise", "decay_epochs=[1]", "values=[0.5, 0.25]"]
    schedule = load_config(TINY, [f"Optimizer.lr.{it}" for it in overrides]).Optimizer.lr
    assert [schedule.rate(step, 2, 3) for step in range(4)] == [0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("Global.use_dali=True", "Global.use_dali"),
        ("Global.eval_mode=retrieval", "Global.eval_mode"),
        ("Arch.data_format=NHWC", "Arch.data_format"),
        ("Arch.infer_add_softmax=False", "Arch.infer_add_softmax"),
        ("AMP={use_amp: True, level: O2}", "AMP.level O2"),
        ("Optimizer.clip_norm=0", "Optimizer.clip_norm"),
        ("Optimizer.lr.last_epoch=5", "Optimizer.lr.last_epoch"),
        ("Optimizer.lr={name: Piecewise}", "Optimizer.lr.values"),
        ("DataLoader.Train.dataset.relabel=True", "relabel"),
        ("DataLoader.Train.dataset.transform_ops.2.NormalizeImage.channel_num=4", "channel_num"),
        ("DataLoader.Train.dataset.transform_ops=[GridMask]", "GridMask"),
        ("DataLoader.Train.dataset.transform_ops=[{ColorJitter: {hue: 0.7}}]", "hue"),
        ("DataLoader.Train.dataset.transform_ops=[{RandomErasing: {sh: 1/0}}]", "quotient"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(cli, override, words):
    cli("train", "-c", STYLE, "-o", override).refused(words)
