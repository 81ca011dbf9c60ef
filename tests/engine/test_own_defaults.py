"""The defaults for the user's own images lose nothing, and a short run is scored as it is."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import TINY, assert_same_arrays, read_metrics, sweep
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, JpegImagePlugin
from shapes import KINDS, save, shape, write_classes, write_splits

import ppcomo
from ppcomo.config import load_config
from ppcomo.data.images import Decoding, fit_levels, read_image, read_samples, samples_of, to_bytes
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import TRANSFORMS
from ppcomo.weights.formats import read_weights

BEST = {"Global.pretrained_model": "run/best_model"}
QUICK = {"Global.image_shape": "[3,32,32]", "Arch.width": 8, "Global.epochs": 20}
QUICK |= {"Global.output_dir": "run", "Global.data_dir": "data", "Global.use_visualdl": False}


def at_the_edge(name, random):
    return shape(name, random, (128, 32), (random.choice([11, 116]), 16))


def narrow(name, random):
    return (900 + 150 * shape(name, random)).astype(np.uint16)


def glowing(name, random):
    """Only brightness tells these apart, and each has a hot pixel."""
    pixels = 1e-3 * (KINDS.index(name) + random.random((32, 32)))
    pixels[tuple(random.integers(32, size=2))] = 50
    return pixels.astype(np.float32)


CASES = {
    "a cue at the edge": {"draw": at_the_edge, "train": 60},
    "mirror images": {"classes": ["rising", "falling", "square"]},
    "narrow 16-bit": {"draw": narrow},
    "dim floats": {"draw": glowing, "suffix": ".tif"},
}


@pytest.mark.parametrize("case", sweep(CASES, ["mirror images", "narrow 16-bit"]))
def test_what_the_usual_transforms_would_destroy_is_learnt_and_exported(cli, case):
    write_splits("data", **CASES[case])
    cli("train", "-c", "image_folder", o=QUICK).ok()
    scores = cli("eval", "-c", "image_folder", o=BEST | {"Arch.width": 8}).json()
    assert scores["top1"] >= 0.9
    assert scores["loss"] < 0.55
    cli("export_model", "-c", "run", "--format", "onnx", o=BEST).ok()
    files, predictor = sorted(Path("data/val").glob("*/*")), ppcomo.Predictor("inference")
    for pictures in (files, map(Image.open, files), [np.array(Image.open(it)) for it in files]):
        answers = zip(predictor.predict(pictures), files, strict=True)
        chances = [it["scores"][it["label_names"].index(file.parent.name)] for it, file in answers]
        assert -np.log(chances).mean() == pytest.approx(scores["loss"], abs=1e-3)


@pytest.mark.parametrize(
    ("backend", "epochs"),
    sweep([("paddle", 3), ("paddle", 12), ("torch", 6)], [("paddle", 3), ("torch", 6)]),
)
def test_the_average_is_about_as_good_however_short_the_run(cli, backend, epochs):
    write_splits("data")
    settings = QUICK | {"Global.epochs": epochs, "Global.backend": backend}
    plain = cli("train", "-c", "image_folder", o=settings | {"Global.output_dir": "plain"}).json()
    cli("train", "-c", "image_folder", o=settings | {"EMA": "{}"}).ok()
    averaged = cli("eval", "-c", "run", "-o", "Global.pretrained_model=run/latest").json()
    assert averaged["top1"] >= plain["eval_top1"] - 0.05
    assert averaged["loss"] <= plain["eval_loss"] + 0.05


def test_early_stopping_sees_what_the_network_has_learnt(cli):
    write_splits("data")
    cli("train", "-c", "image_folder", o=QUICK | {"Global.early_stop_patience": 3}).ok()
    assert len(read_metrics("run")) < 20
    scores = cli("eval", "-c", "run", o=BEST).json()
    assert scores["top1"] == max(line["eval_top1"] for line in read_metrics("run")) >= 0.9
    assert scores["loss"] < 0.55


def test_statistics_come_from_the_training_images_alone(cli):
    write_splits("data", 8, 2)
    cli("train", "-c", TINY).ok()
    write_classes("data/val", 5, seed=1)
    cli("train", "-c", TINY, o={"Global.output_dir": "other", "Global.eval_interval": 3}).ok()
    assert_same_arrays(read_weights("run/latest").arrays, read_weights("other/latest").arrays)


@pytest.mark.parametrize("name", ["cub200", "food101", "stanford_dogs", "mit_indoors", "caltech60"])
def test_the_papers_data_sets_keep_the_papers_recipe(name):
    config = load_config(name).settled()
    train, scoring = (config.split(it).dataset.transform_ops for it in ("Train", "Eval"))
    assert [it.name for it in train[1:]] == ["RandCropImage", "RandFlipImage", "NormalizeImage"]
    assert (scoring[0].draft, scoring[1].resize_short, scoring[2].size) == (None, 256, (224, 224))
    assert not config.Global.mirror_head
    assert not config.Global.precise_bn


@given(st.integers(16, 90), st.integers(16, 90), st.integers(0, 99))
def test_the_warp_keeps_every_part_of_the_image(height, width, seed):
    rows, columns = np.mgrid[:height, :width]
    images = np.dstack([rows, columns, rows]).astype(np.uint8)[None]
    [warped] = TRANSFORMS["RandWarp"]()(images, BatchRng.of(seed, 0, np.arange(1))).astype(int)
    for line, length in [(warped[:, 0, 0], height), (warped[0, :, 1], width)]:
        assert (line[0], line[-1]) == (0, length - 1)
        assert set(np.diff(line)) <= {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(".png", "u2"), (".tif", "u2"), (".ppm", "u2"), (".tif", "f4"), (".tif", "f8")],
)
def test_deep_colour_is_read_in_full(suffix, dtype):
    pixels = np.random.default_rng(0).integers(300, 500, (5, 7, 3)).astype(dtype)
    assert cv2.imwrite(f"a{suffix}", pixels[..., ::-1])
    np.testing.assert_array_equal(read_samples(f"a{suffix}"), pixels)
    shown = read_image(f"a{suffix}", Decoding(levels=(300, 555)))
    np.testing.assert_array_equal(shown, pixels - 300)


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e3), st.floats(0, 1e3), st.booleans())
def test_any_range_keeps_its_contrast_and_its_order(offset, span, gap, outliers):
    random = np.random.default_rng(0)
    images = [offset + span * (random.random((40, 40)) + step) for step in (0, gap)]
    if outliers:
        images[0][0, :3] = np.nan, -3e38, 1e9
    levels = fit_levels(images)
    values = np.concatenate([image[1:].ravel() for image in images])
    assert (np.diff(to_bytes(np.sort(values), levels).astype(int)) >= 0).all()
    assert all(np.ptp(to_bytes(image[1:], levels)) > 50 for image in images)


def test_deep_photos_that_fill_their_range_look_as_in_a_viewer():
    assert fit_levels([np.arange(0, 60_000, 7, np.uint16)]) == (0, 65535)


def test_heic_is_read_upright():
    import pillow_heif

    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:, :32] = 250, 120, 10
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    Image.fromarray(pixels).save("photo.heic", quality=95, exif=exif.tobytes())
    assert np.abs(read_image("photo.heic") - np.rot90(pixels, -1).astype(int)).mean() < 3


def test_a_large_jpeg_is_decoded_small_in_training_and_serving_alike(cli, monkeypatch):
    def photo(name, random):
        return np.kron(shape(name, random), np.ones((20, 20)))

    write_splits("data", 3, 1, draw=photo, suffix=".jpg")
    save("new.jpg", photo("cross", np.random.default_rng(0)))
    cli("train", "-c", TINY).ok()
    cli("export_model", "-c", "run", "--format", "onnx", o=BEST).ok()
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda it: sizes.add(it.size) or load(it)
    )
    cli("train", "-c", TINY, "-o", "Global.epochs=4").ok()
    cli("eval", "-c", "run", o=BEST).ok()
    assert json.loads(cli("infer", "--export", "inference", "new.jpg").ok().out)["scores"]
    assert sizes == {(80, 80)}


def test_a_scale_is_not_carried_over_to_other_data_unsaid(cli):
    write_splits("data", 3, 1, draw=narrow)
    write_splits("far", 3, 1, draw=lambda *given: narrow(*given) + 5000)
    cli("train", "-c", TINY).ok()
    assert "are clipped" in cli("eval", "-c", "run", o=BEST | {"Global.data_dir": "far"}).ok().err
    cli("train", "-c", "run", o={"Global.data_dir": "far", "Global.output_dir": "new"}).ok()
    assert load_config("new").Global.pixel_levels[0] >= 5900


def test_a_loaded_pillow_image_keeps_its_deep_colour():
    pixels = np.random.default_rng(0).integers(300, 500, (5, 7, 3)).astype("u2")
    cv2.imwrite("a.png", pixels[..., ::-1])
    (image := Image.open("a.png")).load()
    np.testing.assert_array_equal(samples_of(image, Decoding(levels=(300, 555))), pixels)
