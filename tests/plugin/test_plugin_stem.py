"""A `Global.image_shape` that is not the images' size must not pick the stem unnoticed."""

import paddle
import pytest
from paddleclas_sources import from_wheel

import ppcomo


def train_step(side, stated, arch=None, **settings):
    """Returns the size of the stem's kernel."""
    builder = from_wheel("ppcls.arch")
    ppcomo.plugin.register()
    settings |= {"device": "cpu", "image_shape": stated and [3, stated, stated]}
    section = {"name": "ResNet18_COMO", "class_num": 5, "width": 4, **(arch or {})}
    model = builder.build_model({"Global": settings, "Arch": section}, "train")
    if settings.get("to_static"):
        builder.apply_to_static({"Global": settings}, model, is_rec=False)
    assert model(paddle.randn([2, 3, side, side])).shape == [2, 5]
    return model.parameters()[0].shape[-1]


@pytest.mark.parametrize(("side", "stated"), [(32, 224), (32, None), (96, 32)])
def test_images_that_call_for_the_other_stem_are_refused(side, stated):
    with pytest.raises(ppcomo.UserError, match=rf"Global.image_shape=\[3,{side},{side}\]"):
        train_step(side, stated)


def test_a_stem_that_suits_or_was_chosen_or_was_trained_stays():
    assert train_step(28, 32) == train_step(32, 32, to_static=True) == 3
    assert train_step(96, 224) == 7
    assert train_step(32, 224, {"stem": "large"}) == 7
    assert train_step(32, 224, checkpoints="output/latest") == 7


@pytest.mark.parametrize(("side", "stated"), [(96, 96), (96, 32), (32, 224)])
def test_vgg_has_one_stem_for_every_size(side, stated):
    assert train_step(side, stated, {"name": "VGG11_COMO"}) == 3
