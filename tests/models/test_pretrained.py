"""timm's ImageNet ResNets, converted, against a forward pass written from their keys alone."""

import numpy as np
import paddle
import pytest
import torch
from helpers import timm_file
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import ppcomo
from ppcomo.data.images import read_image

IMAGENET = {"Arch.class_num": 1000, "Global.image_shape": "[3,224,224]"}


def reference_logits(state, x):
    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        slots = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(state[f"{norm}.{slot}"] for slot in slots))

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    depth = 3 if "layer1.0.conv3.weight" in state else 2
    for block in sorted({key[:8] for key in state if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = x
        for n in range(1, depth + 1):
            y = unit(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            y = y.relu() if n < depth else y
        if f"{block}.downsample.0.weight" in state:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


@pytest.mark.parametrize("name", ["ResNet18", "ResNet50"])
def test_converted_weights_give_the_reference_logits_on_photos(cli, shared, name):
    source = timm_file(name.lower())
    cli("convert_weights", "-c", name, source, "w.pdparams", o=IMAGENET).ok()
    model = ppcomo.build_model(name, class_num=1000)
    ppcomo.load_weights(model, "w")
    model.eval()
    photos = sorted((shared / "camvid_broden/images").rglob("*.jpg"))[::60]
    pixels = np.stack([read_image(path) for path in photos]) / 255
    x = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    x = np.ascontiguousarray(x, np.float32)
    with paddle.no_grad():
        found = model(paddle.to_tensor(x)).numpy()
    np.testing.assert_allclose(
        found, reference_logits(load_file(source), torch.tensor(x)), atol=2e-4
    )


def test_another_architecture_is_refused_with_the_difference(cli):
    state = load_file(timm_file("resnet18"))
    save_file(state, "w.safetensors")
    convert = ("convert_weights", "w.safetensors", "w.pdparams", "-c")
    cli(*convert, "ResNet34", o=IMAGENET).refused("missing: stage1.2.body.0.conv.weight")
    cli(*convert, "ResNet18", o={"Arch.class_num": 1000}).refused(
        "[64, 3, 7, 7], not [64, 3, 3, 3]"
    )
