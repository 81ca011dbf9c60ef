"""Real ImageNet weights: timm's resnet18.a1_in1k, converted and expanded."""

import numpy as np
import paddle
import pytest
from helpers import timm_file

from ppcomo import build_model, expand, load_weights
from ppcomo.data.images import find_images, read_image


@pytest.mark.parametrize("count", [8, pytest.param(301, marks=pytest.mark.full)])
def test_expansion_keeps_the_logits_on_photos(shared, cli, count):
    arch = {"Arch.stem": "large", "Arch.class_num": 1000}
    cli(
        "convert_weights", "-c", "ResNet18", timm_file("resnet18"), "resnet18.pdparams", o=arch
    ).ok()
    model = build_model("ResNet18")
    load_weights(model, "resnet18")
    model.eval()
    wider = expand(model)
    assert len(wider.expanded_layers) == 3

    photos = [path for path in find_images(shared / "camvid_broden") if path.endswith(".jpg")]
    assert len(photos) == 301
    pixels = np.stack([read_image(path) for path in photos[:: 301 // count][:count]])
    images = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    batches = [paddle.to_tensor(images[at : at + 8], "float32") for at in range(0, count, 8)]
    with paddle.no_grad():
        before, after = (np.concatenate([it(b).numpy() for b in batches]) for it in (model, wider))
    change = (np.abs(after - before).max(axis=1) / np.abs(before).max(axis=1)).max()
    print(f"largest relative change of a photo's logits: {change:.1e}")
    assert change < 1e-4
    np.testing.assert_array_equal(after.argmax(axis=1), before.argmax(axis=1))
