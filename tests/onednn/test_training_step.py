"""A whole tuned step of each family of networks against float64; `float64_step` says how."""

import numpy as np
import paddle
import pytest
from float64_step import FACTORS, assert_step_is_right
from helpers import randomise_norms, sweep

from ppcomo import arch, onednn
from ppcomo.arch.layers import Block
from ppcomo.blueprints.registry import MODELS
from ppcomo.onednn.convolution import Convolution, Im2col
from ppcomo.onednn.library import Isa, has
from ppcomo.onednn.winograd import Winograd

NETWORKS = {
    "ResNet18_COMO": (8, 32, {"width": 32}),
    "ResNet50": (8, 64, {"width": 16, "stem": "large"}),
    "VGG11_COMO": (8, 32, {"width": 16, "splits": 3}),
    "ResNeXt50_COMO": (8, 16, {"width": 8, "placement": "all"}),
    "SE_ResNet34_COMO": (8, 24, {"width": 16, "shortcut": "avgpool"}),
    "WRN_28_10_COMO": (8, 16, {"width": 8}),
    "Xception": (8, 16, {"width": 8}),
    "InceptionV3": (4, 32, {"width": 12}),
    "InceptionV4": (4, 32, {"width": 8}),
}
"""The batch, the images' size and the options."""


def calm(model):
    """A new deep network amplifies rounding. Open ReLUs and weak residual branches damp that."""

    def norms(layer):
        return [it for it in layer.sublayers() if isinstance(it, paddle.nn.BatchNorm2D)]

    for norm in norms(model):
        norm.bias.set_value(norm.bias + 1)
    for last in (norms(it.body)[-1] for it in model.sublayers() if isinstance(it, Block)):
        last.weight.set_value(last.weight * 0.2)
    return model


def check(name, batch, size, options, dtype):
    if dtype == "bfloat16" and not onednn.supports_bf16():
        pytest.skip("no bfloat16 instructions")
    entry = MODELS[name]
    blueprint = entry.make(entry.options(class_num=10, image_size=32, **options))
    paddle.seed(0)
    model = calm(randomise_norms(arch.build(blueprint)))
    images = np.random.default_rng(0).normal(0.3, 1, (batch, 3, size, size)).astype("float32")
    return assert_step_is_right(blueprint, model, images, dtype)


def tiles(convolutions):
    """The strides and tiles at which Winograd's method took all three passes."""
    return {
        (it.stride[0], it.forward_tile)
        for it in convolutions
        if isinstance(it, Winograd) and it.forward_tile and it.input_tile and it.weight_tile
    }


@pytest.mark.parametrize("dtype", FACTORS)
@pytest.mark.parametrize("name", sweep(NETWORKS, ["ResNet18_COMO", "ResNeXt50_COMO"]))
def test_family(name, dtype):
    convolutions = check(name, *NETWORKS[name], dtype)
    if dtype == "float32" and name not in ("ResNeXt50_COMO", "Xception"):  # These have groups.
        assert tiles(convolutions)


@pytest.mark.parametrize("dtype", FACTORS)
def test_every_method_of_convolution(dtype):
    convolutions = check("ResNet18_COMO", 12, 64, {"width": 64, "stem": "large"}, dtype)
    if dtype == "float32" or not has(Isa.AMX):
        assert {type(it) for it in convolutions} == {Convolution, Im2col, Winograd}
        assert tiles(convolutions) >= {(1, 4 if dtype == "float32" else 2), (2, 2)}
