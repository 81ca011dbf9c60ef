"""Our transforms, schedules and loss against PaddleClas's."""

import random

import numpy as np
import paddle
import pytest
from paddleclas_sources import from_checkout, from_wheel
from PIL import Image
from scipy import ndimage, stats

from ppcomo import UserError
from ppcomo.data.images import read_image
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import BATCH_TRANSFORMS, TRANSFORMS
from ppcomo.data.transforms.autoaugment import IMAGENET_POLICY, OPERATIONS
from ppcomo.loss.cross_entropy import CELoss
from ppcomo.metric import RunningMetrics
from ppcomo.optimizer.learning_rate import SCHEDULES

NOISE = np.random.default_rng(0).uniform(-500, 750, (37, 52, 3))
IMAGE = ndimage.gaussian_filter(NOISE, (2, 2, 0)).clip(0, 255).astype(np.uint8)
DRAWS = 1500


def ours(name, settings, image=IMAGE, count=1):
    images = np.broadcast_to(image, (count, *image.shape))  # Read-only, as inputs must stay.
    return TRANSFORMS[name](**settings)(images, BatchRng.of(0, 0, np.arange(count)))


def seed_theirs():
    random.seed(0)
    np.random.seed(0)


def assert_same_distribution(ours, theirs):
    """Of each column."""
    assert (
        stats.ks_2samp(np.round(ours, 4), np.round(theirs, 4), method="asymp").pvalue.min() > 1e-3
    )


@pytest.mark.parametrize("source", ["wheel", "checkout"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ResizeImage", {"resize_short": 24}),
        ("ResizeImage", {"resize_short": 63, "interpolation": "bicubic"}),
        ("ResizeImage", {"size": [20, 30], "interpolation": "bicubic", "backend": "pil"}),
        ("CropImage", {"size": 20}),
        ("CropImage", {"size": [21, 30]}),
        ("NormalizeImage", {"scale": "1.0/255.0", "order": ""}),
        ("NormalizeImage", {"scale": 0.5, "mean": [9, 8, 7], "std": [90, 80, 70], "order": "hwc"}),
    ],
)
def test_deterministic_transforms(source, name, settings):
    theirs = (
        from_wheel("deploy.python.preprocess")
        if source == "wheel"
        else from_checkout("data.preprocess")
    )
    expected = getattr(theirs, name)(**settings)(IMAGE)
    np.testing.assert_allclose(ours(name, settings)[0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"padding": 4},
        {"padding": 3, "padding_mode": "reflect"},
        {"padding": [1, 2], "padding_mode": "edge"},
        {"padding": [1, 2, 3, 4], "padding_mode": "symmetric"},
        {"padding": [1, 2, 3, 4], "fill": (5, 6, 7)},
    ],
)
def test_padding(settings):
    expected = paddle.vision.transforms.Pad(**settings)(Image.fromarray(IMAGE))
    np.testing.assert_array_equal(ours("Pad_paddle_vision", settings)[0], expected)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("settings", [{}, {"to_rgb": False}, {"backend": "pil"}])
def test_decoding(tmp_path, suffix, settings):
    Image.fromarray(IMAGE).save(path := tmp_path / f"a.{suffix}")
    expected = from_checkout("data.preprocess").DecodeImage(**settings)(path.read_bytes())
    np.testing.assert_array_equal(ours("DecodeImage", settings, read_image(path))[0], expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_each_operation_of_the_two_policies(sign, monkeypatch):
    monkeypatch.setattr(random, "choice", lambda _: sign)
    picture = Image.fromarray(IMAGE)
    for magnitude in (3, 5, 9):
        theirs = from_checkout("data.preprocess").RandAugment(magnitude=magnitude)
        assert set(theirs.func) == set(OPERATIONS)
        for name, operation in theirs.func.items():
            result = TRANSFORMS["RandAugment"]().operate(picture, name, magnitude / 10, sign)
            np.testing.assert_array_equal(result, operation(picture, theirs.level_map[name]), name)
    pairs = from_checkout("data.preprocess").AutoAugment().policies
    for steps, pair in zip(IMAGENET_POLICY, pairs, strict=True):
        for number, (name, chance, magnitude) in enumerate(steps, start=1):
            p, operation, amount = (
                vars(pair)[f"{it}{number}"] for it in ("p", "operation", "magnitude")
            )
            result = TRANSFORMS["AutoAugment"]().operate(picture, name, magnitude / 9, sign)
            assert chance == p
            np.testing.assert_array_equal(result, operation(picture, amount), name)


@pytest.mark.parametrize(
    "settings",
    [
        {"brightness": [0.7, 0.7]},
        {"saturation": [0.3, 0.3]},
        {"hue": [-0.2, -0.2]},
    ],
)
def test_each_change_of_colour(settings):
    expected = paddle.vision.transforms.ColorJitter(**settings)(Image.fromarray(IMAGE))
    np.testing.assert_array_equal(ours("ColorJitter", settings)[0], expected)


def test_a_change_of_contrast():
    expected = paddle.vision.transforms.adjust_contrast(Image.fromarray(IMAGE), 1.4)
    np.testing.assert_array_equal(ours("ColorJitter", {"contrast": [1.4, 1.4]})[0], expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RandCropImage", {"size": 16}),
        (
            "RandCropImage",
            {"size": 16, "scale": [0.3, 0.6], "ratio": [0.3, 3], "use_log_aspect": True},
        ),
        ("RandFlipImage", {"flip_code": -1}),
        ("RandomErasing", {}),
        (
            "RandomErasing",
            {"EPSILON": 0.9, "sh": "1.0/3.0", "use_log_aspect": True, "mode": "pixel"},
        ),
        ("Cutout", {"n_holes": 2, "length": 20, "fill_value": None}),
        (
            "ColorJitter",
            {"brightness": 0.4, "contrast": 1.2, "saturation": 0.4, "hue": 0.1, "prob": 0.8},
        ),
        ("RandAugment", {}),
        ("AutoAugment", {}),
    ],
)
def test_random_transforms_draw_from_the_same_distribution(name, settings):
    def summary(images):
        images = np.asarray(images, np.float64)
        return np.stack(
            [images.mean((1, 2, 3)), images.std((1, 2, 3)), images[:, :8, :8, 0].mean((1, 2))], 1
        )

    theirs = getattr(from_checkout("data.preprocess"), name)(**settings)
    image = IMAGE / np.float32(64) if name == "RandomErasing" else IMAGE
    seed_theirs()
    expected = [theirs(image.copy()) for _ in range(DRAWS)]
    assert_same_distribution(summary(ours(name, settings, image, DRAWS)), summary(expected))


def mixed(name, settings, count=DRAWS):
    """Batches of four images, each filled with its own class's number."""
    images = np.broadcast_to(np.arange(4, dtype=np.float32)[:, None, None, None], (4, 12, 20, 3))
    mix, generator = BATCH_TRANSFORMS[name](**settings), np.random.default_rng(0)
    return [mix(images, np.eye(4, dtype=np.float32), generator) for _ in range(count)]


MIXERS = [
    ("MixupOperator", {"alpha": 0.2}),
    ("CutmixOperator", {}),
    (
        "OpSampler",
        {"MixupOperator": {"alpha": 0.8, "prob": 0.3}, "CutmixOperator": {"alpha": 1, "prob": 0.5}},
    ),
]


@pytest.mark.parametrize(("name", "settings"), MIXERS)
def test_labels_mix_as_the_pixels_do(name, settings):
    batches = mixed(name, settings, 50)
    assert any(targets.max(axis=1).min() < 0.9 for _, targets in batches)
    for images, targets in batches:
        np.testing.assert_allclose(images.mean((1, 2, 3)), targets @ np.arange(4), atol=1e-5)


@pytest.mark.parametrize(("name", "settings"), MIXERS)
def test_mixing_draws_from_the_same_distribution(name, settings):
    copied = {key: dict(it) if isinstance(it, dict) else it for key, it in settings.items()}
    theirs = getattr(from_checkout("data.preprocess"), name)(class_num=4, **copied)
    batch = [(np.full((3, 12, 20), label, np.float32), label) for label in range(4)]
    seed_theirs()
    expected = [theirs(batch)[0][0] for _ in range(DRAWS)]
    actual = [images[0] for images, _ in mixed(name, settings)]
    assert_same_distribution(
        *([(it.mean(), it.std()) for it in side] for side in (actual, expected))
    )


def test_cutout_fills_a_square_with_black():
    holes = (ours("Cutout", {"length": 10}, np.ones_like(IMAGE), 200) == 0).all(axis=3)
    rows, columns = holes.any(axis=2).sum(axis=1), holes.any(axis=1).sum(axis=1)
    np.testing.assert_array_equal(holes.sum(axis=(1, 2)), rows * columns)
    assert (rows.min(), rows.max(), columns.max()) == (5, 10, 10)


def test_random_erasing_keeps_to_its_chance_and_area():
    settings = {"EPSILON": 0.25, "sl": 0.1, "sh": 0.2, "mean": [7, 8, 9]}
    areas = (ours("RandomErasing", settings, np.zeros_like(IMAGE), 800) == [7, 8, 9]).mean(
        (1, 2, 3)
    )
    assert 0.2 < (areas > 0).mean() < 0.3
    assert 0.09 < areas[areas > 0].min() < 0.11 < 0.19 < areas.max() < 0.22


@pytest.mark.parametrize("name", ["RandAugment", "AutoAugment", "ColorJitter"])
def test_retouching_needs_bytes(name):
    weakest = {"magnitude": 0} if name == "RandAugment" else {}
    assert ours(name, weakest, count=60).shape == (60, *IMAGE.shape)
    with pytest.raises(UserError, match="before NormalizeImage"):
        ours(name, {}, IMAGE.astype(np.float32))


@pytest.mark.parametrize(
    "extra",
    [{}, {"warmup_epoch": 5, "warmup_start_lr": 0.01}, {"warmup_epoch": 2, "by_epoch": True}],
)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Cosine", {"learning_rate": 0.1, "eta_min": 1e-3}),
        ("Linear", {"learning_rate": 0.1, "end_lr": 1e-3, "power": 2}),
        ("Piecewise", {"decay_epochs": [3, 40], "values": [0.4, 0.2, 0.05]}),
        ("Piecewise", {"decay_epochs": [3], "values": [0.4, 0.2], "learning_rate": 0.8}),
        ("MultiStepDecay", {"learning_rate": 0.1, "milestones": [20, 30, 400], "gamma": 0.5}),
        ("ConstLR", {"learning_rate": 0.1}),
    ],
)
def test_schedules(name, settings, extra):
    epochs, steps = 100, 7
    # Under by_epoch, its Linear alone takes the warm-up's steps for epochs (docs/paddleclas.md).
    told = 1 if name == "Linear" and "by_epoch" in extra else steps
    theirs = from_checkout("optimizer").build_lr_scheduler(
        {"name": name, **settings, **extra}, epochs, told
    )
    expected = []
    for step in range(1, epochs * steps + 1):
        expected.append(theirs())
        if not theirs.by_epoch or step % steps == 0:
            theirs.step()
    schedule = SCHEDULES[name](**settings, **extra)
    actual = [schedule.rate(step, steps, epochs) for step in range(epochs * steps)]
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 1), ({"epsilon": 0.1}, 1), ({"epsilon": 0.2}, 0.7)]
)
def test_loss(settings, share):
    logits = np.random.default_rng(0).normal(0, 3, (6, 10)).astype(np.float32)
    labels, one_hot = np.arange(6), np.eye(10, dtype=np.float32)
    shares = share * one_hot[labels] + (1 - share) * one_hot[labels + 1]
    theirs = from_checkout("loss").build_loss([{"CELoss": {"weight": 1.0, **settings}}])
    expected = theirs(*map(paddle.to_tensor, (logits, labels[:, None] if share == 1 else shares)))
    metrics = RunningMetrics.of([])
    loss = CELoss(**settings)
    metrics.add(logits, labels, loss.total(logits, loss.targets(shares)))
    assert metrics.loss == pytest.approx(float(expected["loss"]), rel=1e-6)
