import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY

import ppcomo
from ppcomo.models.complexity import measure
from ppcomo.models.frameworks import framework_of

# Parameters and GFLOPs at 32 pixels and 100 classes: plain, then with two splits.
PUBLISHED = {
    "VGG11": (9_274_532, 0.306, 10_824_612, 0.419),
    "VGG13": (9_459_236, 0.457, 11_009_316, 0.570),
    "VGG16": (14_770_212, 0.626, 16_320_292, 0.740),
    "VGG19": (20_081_188, 0.796, 21_631_268, 0.910),
    "ResNet18": (11_220_132, 1.111, 14_146_468, 1.325),
    "ResNet34": (21_328_292, 2.319, 24_254_628, 2.533),
    "ResNet50": (23_705_252, 2.596, 70_784_164, 6.589),
    "ResNet101": (42_697_380, 5.020, 89_776_292, 9.013),
    "ResNet152": (58_341_028, 7.445, 105_419_940, 11.438),
}

USER_FILE = """
import ppcomo
from paddle import nn
from ppcomo.blueprints.parts import Como, Conv, Head

@ppcomo.register_model
def Drawn(class_num, image_size, width=4):
    return {"stem": Conv(3, width), "body": Como(width, 8, stride=2), "head": Head(8, class_num)}

@ppcomo.register_model
def Layered(class_num, image_size, **options):
    como = ppcomo.COMO(3, options["width"], stride=2)
    tail = nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(options["width"], class_num)
    return nn.Sequential(como, nn.GELU(), *tail)
"""


@pytest.mark.parametrize("suffix", ["", "_COMO"])
@pytest.mark.parametrize("family", PUBLISHED)
def test_counts_equal_the_papers(family, suffix):
    cost = measure(ppcomo.build_model(family + suffix, class_num=100, image_size=32), 32)[""]
    expected = PUBLISHED[family][2:] if suffix else PUBLISHED[family][:2]
    assert (cost.parameters, round(cost.flops / 1e9, 3)) == expected


def test_the_large_stem_gives_the_imagenet_resnet():
    cost = measure(ppcomo.build_model("ResNet18"), 224)[""]
    assert (cost.parameters, round(cost.flops / 2e9, 2)) == (11_689_512, 1.81)  # As torchvision.


@pytest.mark.parametrize("backend", ["paddle", "torch"])
def test_weights_start_uniform_within_the_root_of_the_fan_in(backend):
    model = ppcomo.build_model("ResNet18_COMO", class_num=100, width=16, backend=backend)
    for key, array in framework_of(model).get_weights(model).items():
        if array.ndim > 1:
            bound = (len(array) if array.ndim == 2 else array[0].size) ** -0.5
            assert 0.98 * bound < np.abs(array).max() <= bound * (1 + 1e-6), key
            assert array.std() == pytest.approx(bound / 3**0.5, rel=0.06), key
        elif ".bn." in key:
            assert set(array.tolist()) == {key.endswith(("weight", "variance"))}, key


def test_list_models_filters_and_sorts_by_depth():
    assert ppcomo.list_models("ResNet[0-9]*_COMO") == [
        f"ResNet{depth}_COMO" for depth in (18, 34, 50, 101, 152)
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet18_como", {}, "Did you mean ResNet18_COMO"),
        ("ResNet18_COMO", {"split": 3}, "Did you mean splits"),
        ("ResNet18", {"splits": 3}, "splits is not a setting of ResNet18"),
        ("ResNet18_COMO", {"splits": 0}, "splits should be greater than 0"),
        ("ResNet18_COMO", {"split_kernel": 2}, "should be odd"),
        ("VGG11", {"backend": "jax"}, "jax is not a backend"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ppcomo.UserError, match=message):
        ppcomo.build_model(name, **options)


def test_summary_shows_counts_and_como_layers(cli):
    out = cli("summary", "ResNet18_COMO").ok().out
    assert "14,146,468" in out
    assert "1.325" in out
    assert out.count("COMO x 2") == 3


@pytest.mark.parametrize(("name", "backend"), [("Drawn", "torch"), ("Layered", "paddle")])
def test_a_users_model_trains_through_the_tool(folders, name, backend):
    Path("my_net.py").write_text(USER_FILE)
    command = [sys.executable, ROOT / "tools/train.py", "--import", "my_net.py", "-c", TINY]
    command += ["-o", f"Arch.name={name}", "-o", f"Global.backend={backend}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"epoch": 3' in done.stdout


def test_importing_and_reading_a_config_load_no_framework():
    code = (
        "import sys, ppcomo, ppcomo.engine.trainer, ppcomo.config; ppcomo.list_models();"
        "ppcomo.config.load_config('ResNet34_COMO'); print({'paddle', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
