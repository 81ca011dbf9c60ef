"""Our networks as backbones of the wheel, and of a checkout if there is one."""

import copy
import importlib.util
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import assert_same_arrays, randomise_norms
from paddle import nn
from paddleclas_sources import from_checkout, from_wheel
from PIL import Image

import ppcomo
from ppcomo import UserError, build_model, list_models, load_weights, onednn, save_weights
from ppcomo.arch import como_layers, get_weights, trace
from ppcomo.blueprints.registry import MODELS
from ppcomo.plugin.transforms import speed_up
from ppcomo.utils.arrays import relative_difference

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 32, 32)).astype(np.float32)
NARROW = {"name": "ResNet18_COMO", "class_num": 5, "width": 4}


@pytest.fixture(params=["wheel", "checkout"])
def arch(request):
    module = from_wheel("ppcls.arch") if request.param == "wheel" else from_checkout("arch")
    ppcomo.plugin.register()
    return module


@pytest.fixture
def build(arch):
    def from_config(section, size=32, mode="train", **settings):
        config = {"Global": {"image_shape": [3, size, size], **settings}, "Arch": section}
        with paddle.utils.unique_name.guard():  # Some of theirs give weights fixed names.
            return arch.build_model(config, mode)

    return from_config


def run(model, *more):
    model.eval()
    return model(paddle.to_tensor(IMAGES), *more)


def saved(path="ours.pdparams", **changes):
    model = randomise_norms(build_model(**NARROW | {"image_size": 32} | changes))
    save_weights(model, path)
    return trace(model, IMAGES)


def test_every_como_network_is_registered_and_no_name_is_shadowed(arch):
    names = ppcomo.plugin.register()
    assert set(list_models("*_COMO")) <= set(names)
    for name in ("ResNet18", "ResNet50", "VGG16", "InceptionV3", "InceptionV4"):
        assert name not in names
        assert "ppcls.arch.backbone" in getattr(arch, name).__module__
    model = arch.backbone.VGG11_COMO(class_num=5, width=4)
    assert isinstance(model, arch.TheseusLayer)
    assert run(model).shape == [2, 5]


def test_a_users_own_network_is_registered_too(build, monkeypatch):
    monkeypatch.setattr(MODELS, "_entries", dict(MODELS.entries))
    monkeypatch.setattr(MODELS, "_origins", dict(MODELS._origins))

    @ppcomo.register_model
    def OneComo(class_num):
        return nn.Sequential(ppcomo.COMO(3, class_num), nn.AdaptiveAvgPool2D(1), nn.Flatten())

    ppcomo.plugin.register()
    assert run(build({"name": "OneComo", "class_num": 3})).shape == [2, 3]


@pytest.mark.parametrize(
    ("size", "options", "kernel"), [(32, {}, 3), (224, {}, 7), (32, {"stem": "large"}, 7)]
)
def test_the_stem_suits_the_image_size(build, size, options, kernel):
    alone = build(NARROW | options, size)
    inside = build({"name": "RecModel", "Backbone": NARROW | options}, size).backbone
    assert alone.stem[0].conv.weight.shape[-1] == inside.stem[0].conv.weight.shape[-1] == kernel


IMPORTED_FIRST = """
import ppcomo
from paddleclas.ppcls.arch import build_model
from paddleclas.ppcls.arch import build_model as under_another_name
from paddleclas.ppcls import arch

held = [build_model]
ppcomo.plugin.register()
ppcomo.plugin.register()
section = {"name": "ResNet18_COMO", "class_num": 5, "width": 4}
for build in (build_model, under_another_name, arch.build_model, *held):
    model = build({"Global": {"image_shape": [3, 32, 32]}, "Arch": section}, mode="eval")
    assert (model.stem[0].conv.weight.shape[-1], model.for_training) == (3, False)
"""


def test_a_build_model_that_was_imported_before_register_knows_the_config():
    from_wheel()
    subprocess.run([sys.executable, "-c", IMPORTED_FIRST], check=True)


def test_a_config_reaches_no_later_network(build, arch):
    with pytest.raises(UserError, match="splitz"):
        build(NARROW | {"splitz": 3}, mode="eval")
    model = arch.ResNet18_COMO(class_num=5, width=4)
    assert (model.stem[0].conv.weight.shape[-1], model.for_training) == (7, True)


def test_weights_go_both_ways(build):
    expected = saved()[""]
    model = build(NARROW | {"pretrained": "ours", "infer_add_softmax": True}, mode="eval")
    np.testing.assert_array_equal(run(model).numpy(), expected)
    paddle.save(model.state_dict(), "theirs.pdparams")
    back = build_model(**NARROW, image_size=32)
    load_weights(back, "theirs")
    assert_same_arrays(get_weights(back), get_weights(model))


def test_training_may_start_from_a_plain_network_with_other_classes(build, arch):
    expected = saved(name="ResNet18", class_num=9)["stage4"]
    by_arch, by_global = build(NARROW | {"pretrained": "ours.pdparams"}), build(NARROW)
    arch.load_dygraph_pretrain([by_global, None], "ours")
    for model in (by_arch, by_global):
        np.testing.assert_allclose(trace(model, IMAGES)["stage4"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "mode", "words"),
    [
        ({"image_size": 224}, "train", "stem"),
        ({"splits": 3}, "train", "stage2.0.shortcut.conv.weight"),
        ({"name": "ResNet34_COMO"}, "train", "not in the model"),
        ({"name": "ResNet18"}, "eval", "stage2.0.shortcut.conv.weight"),
        ({"class_num": 9}, "export", "head.fc.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused(build, arch, changes, mode, words):
    saved(**changes)
    with pytest.raises(UserError, match=words):
        build(NARROW | {"pretrained": "ours"}, mode=mode)
    with pytest.raises(UserError, match=words):
        arch.load_dygraph_pretrain(build(NARROW, mode=mode), "ours")
    nested = {f"backbone.{key}": value for key, value in paddle.load("ours.pdparams").items()}
    with pytest.raises(UserError, match=words):
        build({"name": "RecModel", "Backbone": NARROW}, mode=mode).set_dict(nested)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pretrained": True}, "published weights"),
        ({"pretrained": "nowhere"}, "no weights at"),
        ({"splitz": 3}, "Did you mean splits"),
        ({"data_format": "NHWC"}, "data_format"),
        ({"stop_after": "stage9"}, "no layer stage9"),
    ],
)
def test_bad_options_are_refused(build, options, words):
    with pytest.raises(UserError, match=words):
        build(NARROW | options)


def test_stop_after_and_return_patterns(build):
    expected = saved()
    trained = NARROW | {"pretrained": "ours"}
    stopped = build(trained | {"stop_after": "stage3[0]"})
    np.testing.assert_array_equal(run(stopped).numpy(), expected["stage3.0"])

    outputs = run(build(trained | {"return_patterns": ["stage2[0].shortcut", "stage3"]}))
    names = {"logits": "", "stage2[0].shortcut": "stage2.0.shortcut", "stage3": "stage3"}
    assert outputs.keys() == names.keys()
    for pattern, name in names.items():
        np.testing.assert_array_equal(outputs[pattern].numpy(), expected[name])
    assert list(run(build(NARROW | {"return_stages": [0, 3]}))) == ["logits", "stage1", "stage4"]
    with pytest.raises(UserError, match="no layer blocks"):
        run(build(NARROW | {"return_patterns": ["blocks[3]"]}))


def test_freeze_befor_and_upgrade_sublayer(build):
    saved()
    model = build(NARROW | {"pretrained": "ours", "freeze_befor": "stage2"})
    model.upgrade_sublayer("head.fc", lambda *_: nn.Linear(32, 11))
    logits = model(paddle.to_tensor(IMAGES))
    logits.sum().backward()
    assert logits.shape == [2, 11]
    trained = {
        name.partition(".")[0] for name, it in model.named_parameters() if it.grad is not None
    }
    assert trained == {"stage3", "stage4", "head"}


def test_as_the_backbone_of_a_rec_model(build):
    expected = saved()["head.pool"].reshape(2, -1)
    section = {
        "name": "RecModel",
        "infer_output_key": "features",
        "Backbone": NARROW | {"pretrained": "ours"},
        "BackboneStopLayer": {"name": "flatten"},
        "Neck": {"name": "FC", "embedding_size": 32, "class_num": 8},
        "Head": {"name": "FC", "embedding_size": 8, "class_num": 3},
    }
    model = build(section)
    outputs = run(model)
    np.testing.assert_array_equal(outputs["backbone"].numpy(), expected)
    again = build(section, mode="eval")
    again.set_state_dict(model.state_dict())
    np.testing.assert_array_equal(run(again)["logits"].numpy(), outputs["logits"].numpy())


def test_as_a_distillation_student(build):
    expected = saved()[""]
    members = [{"Teacher": dict(NARROW)}, {"Student": NARROW | {"name": "VGG11_COMO"}}]
    model = build({"name": "DistillationModel", "models": members, "freeze_params_list": [1, 0]})
    model.set_dict({f"Teacher.{key}": it for key, it in paddle.load("ours.pdparams").items()})
    outputs = run(model)
    np.testing.assert_array_equal(outputs["Teacher"].numpy(), expected)
    nn.functional.mse_loss(outputs["Student"], outputs["Teacher"]).backward()
    assert model.Student.stage2[0].conv.weight.grad.abs().sum() > 0
    assert model.Teacher.stem[0].conv.weight.grad is None


def test_batch_norm_is_folded_for_export(build):
    expected = saved()[""]
    model = copy.deepcopy(build(NARROW | {"pretrained": "ours"}, mode="export"))
    assert not model.is_repped
    model.re_parameterize()
    assert model.is_repped
    assert not any(isinstance(layer, nn.BatchNorm2D) for layer in model.sublayers())
    np.testing.assert_allclose(run(model).numpy(), expected, atol=1e-5)


def test_a_network_for_one_size_is_folded_at_that_size(build, monkeypatch):
    monkeypatch.setattr(MODELS, "_entries", dict(MODELS.entries))
    monkeypatch.setattr(MODELS, "_origins", dict(MODELS._origins))

    @ppcomo.register_model
    def OneSize(class_num, image_size):
        body = nn.Conv2D(1, 2, 1), nn.BatchNorm2D(2), nn.Flatten()
        return nn.Sequential(*body, nn.Linear(2 * image_size**2, class_num))

    ppcomo.plugin.register()
    model = build({"name": "OneSize", "class_num": 5}, mode="export", image_shape=[1, 12, 12])
    model.re_parameterize()
    assert not any(isinstance(layer, nn.BatchNorm2D) for layer in model.sublayers())


def test_their_resnets_weights_load_into_their_resnet_untranslated():
    source, target = (from_wheel("ppcls.arch").ResNet18_vd(class_num=5) for _ in range(2))
    ppcomo.save_weights(source, "theirs.pdparams")
    ppcomo.load_weights(target, "theirs.pdparams")
    np.testing.assert_array_equal(target.fc.weight, source.fc.weight)


def test_the_wheels_resnet50_loads_into_ours_and_its_resnet18_is_refused():
    paddle.seed(0)
    theirs = randomise_norms(from_wheel().ResNet50(class_num=5))
    paddle.save(theirs.state_dict(), "50.pdparams")
    ours = build_model("ResNet50", class_num=5)
    load_weights(ours, "50")
    expected = run(theirs).numpy()
    assert np.abs(run(ours).numpy() - expected).max() < 1e-5 * np.abs(expected).max()

    paddle.save(from_wheel().ResNet18(class_num=5).state_dict(), "18.pdparams")
    with pytest.raises(UserError, match="first block has a projection shortcut"):
        load_weights(build_model("ResNet18", class_num=5), "18")


def test_the_command_runs_a_script_against_the_wheel(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(from_wheel(), "VGG11_COMO", raising=False)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    (tmp_path / "mine.py").write_text(
        "import sys, paddleclas\n"
        "print(__name__, paddleclas.VGG11_COMO(width=4).head.fc.weight.numpy().shape, sys.argv[1:])"
    )
    result = cli("paddleclas", "mine.py", "-c", "x.yaml", "-o", "A.b=1", "--help").ok()
    assert result.out == "__main__ (32, 1000) ['-c', 'x.yaml', '-o', 'A.b=1', '--help']\n"
    cli("paddleclas", "tools/train.py").refused("no such script")


@pytest.mark.skipif(bool(onednn.unavailable_reason()), reason="needs the tuned kernels")
def test_only_the_block_accelerates_and_never_an_export(build):
    stock = type(build(NARROW))
    with ppcomo.plugin.accelerating():
        assert type(model := build(NARROW, mode="infer")) is not stock
        assert type(build(NARROW, mode="export")) is stock
    assert run(model).shape == [2, 5]
    assert type(build(NARROW)) is stock


@pytest.mark.parametrize("options", [{"order": ""}, {"order": "hwc", "channel_num": 4}])
def test_the_faster_transforms_give_the_same_pixels(arch, options):
    # A module of its own, which no other test has sped up. The wheel has only the predictor's.
    name = "ppcls.data.preprocess.ops.operators"
    spec = importlib.util.find_spec(
        name if arch.__name__ == "ppcls.arch" else "paddleclas.deploy.python.preprocess"
    )
    spec.loader.exec_module(ops := importlib.util.module_from_spec(spec))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype="u1")).save(
        "a.png"
    )

    def pixels(seed):
        random.seed(seed)
        image = ops.DecodeImage()(Path("a.png").read_bytes())
        for op in (ops.RandCropImage(24), ops.RandFlipImage(), ops.NormalizeImage(**options)):
            image = op(image)
        return image

    expected = np.stack([pixels(seed) for seed in range(8)])
    speed_up(ops)
    np.testing.assert_array_equal([pixels(seed) for seed in range(8)], expected, strict=True)


def test_without_paddleclas(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match="PYTHONPATH"):
        ppcomo.plugin.register()


THEIRS = {"name": "PPLCNet_x0_25_COMO", "class_num": 5}


def saved_plain(arch, name="PPLCNet_x0_25", path="plain.pdparams", **options):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model = randomise_norms(getattr(arch, name)(**{"class_num": 5} | options))
    paddle.save(model.state_dict(), path)
    return model


def assert_close(ours, expected):
    assert relative_difference(ours.numpy(), expected.numpy()) < 1e-4


def test_each_of_their_backbones_has_a_como_name_and_ours_stay_ours(build, arch):
    assert all(hasattr(arch, f"{it}_COMO") for it in ("ResNet50_vd", "PPHGNet_tiny", "DenseNet121"))
    assert not hasattr(arch, "ResNet18_COMO_COMO")
    assert "stage1" in build(NARROW)._sub_layers


@pytest.mark.parametrize(
    "name",
    [
        "PPLCNet_x0_25",
        "ResNet18_vd",
        *(
            pytest.param(it, marks=pytest.mark.full)
            for it in ("MobileNetV3_large_x1_0", "ResNet50_vd", "MobileNetV2_x0_25", "DarkNet53")
        ),
    ],
)
def test_their_backbone_expands_from_its_own_weights_and_loads_the_expanded_ones(build, arch, name):
    expected, section = run(saved_plain(arch, name)), THEIRS | {"name": f"{name}_COMO", "splits": 3}
    model = build(section | {"pretrained": "plain"})
    assert {splits for splits, _ in como_layers(model).values()} == {3}
    assert_close(run(model), expected)

    paddle.save(randomise_norms(model).state_dict(), "wide.pdparams")
    later = copy.deepcopy(build(section, mode="eval"))
    for path, logits in (("plain", expected), ("wide", run(model))):
        arch.load_dygraph_pretrain(later, path)
        assert_close(run(later), logits)


def test_their_published_weights_load_before_the_expansion(build, arch, monkeypatch):
    expected = run(saved_plain(arch))
    for module in ("save_load", "download"):
        target = f"{arch.__name__.removesuffix('arch')}utils.{module}.get_weights_path_from_url"
        monkeypatch.setattr(target, lambda url: "plain.pdparams")
    for pretrained in (True, "https://example.invalid/plain.pdparams"):
        assert_close(run(build(THEIRS | {"pretrained": pretrained})), expected)


def test_weights_that_do_not_fit_their_expanded_backbone_are_refused(build, arch):
    saved_plain(arch, "PPLCNet_x0_35", "wider.pdparams")
    saved_plain(arch, path="classes.pdparams", class_num=9)
    paddle.save(build(THEIRS | {"splits": 3}).state_dict(), "splits.pdparams")
    model = build(THEIRS, mode="eval")
    for path in ("wider", "classes", "splits"):
        with pytest.raises(UserError, match="does not fit PPLCNet_x0_25_COMO"):
            arch.load_dygraph_pretrain(model, path)
    assert run(build(THEIRS | {"pretrained": "classes"})).shape == [2, 5]
    with pytest.raises(UserError, match="missing"):  # Its keys lack `backbone.`
        arch.load_dygraph_pretrain(build({"name": "RecModel", "Backbone": THEIRS}), "classes")


@pytest.mark.parametrize(
    "options",
    [
        {"return_patterns": ["blocks3[0].dw_conv", "blocks4"]},
        {"return_stages": [0, 2]},
        {"stop_after": "blocks4[0]"},
    ],
)
def test_their_expanded_backbone_is_cut_and_tapped_like_the_plain_one(build, arch, options):
    plain = saved_plain(arch)
    if "stop_after" in options:
        plain.stop_after(options["stop_after"])
    else:
        plain.update_res(options.get("return_patterns", ["blocks2", "blocks4"]))
    expected = run(plain)
    outputs = run(copy.deepcopy(build(THEIRS | options | {"pretrained": "plain"})))
    paddle.utils.map_structure(assert_close, outputs, expected)


def test_their_expanded_backbone_inside_their_containers(build, arch):
    expected = run(saved_plain(arch))
    members = [{"Teacher": THEIRS | {"pretrained": "plain"}}, {"Student": dict(THEIRS)}]
    assert_close(run(build({"name": "DistillationModel", "models": members}))["Teacher"], expected)

    section = {"name": "RecModel", "BackboneStopLayer": {"name": "flatten"}}
    plain = randomise_norms(build(section | {"Backbone": THEIRS | {"name": "PPLCNet_x0_25"}}))
    model = build(section | {"Backbone": THEIRS})
    model.set_dict(plain.state_dict())
    assert_close(run(model)["features"], run(plain)["features"])


@pytest.mark.full
def test_a_block_with_como_keeps_its_branches_on_export(build):
    model = randomise_norms(build({"name": "PPLCNetV2_small_COMO", "class_num": 5}, mode="export"))
    expected = run(model)
    for layer in model.sublayers(include_self=True):
        if hasattr(layer, "re_parameterize") and not layer.is_repped:
            layer.re_parameterize()
    assert_close(run(model), expected)
