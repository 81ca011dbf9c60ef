"""Every registered network against its PyTorch twin, and against the published counts."""

from itertools import product

import numpy as np
import paddle
import pytest
import torch
from float64_step import FACTORS, assert_step_is_right, errors
from helpers import assert_same_arrays, randomise_norms, sweep

from ppcomo import UserError, arch, build_model, onednn, torch_arch
from ppcomo.blueprints.registry import MODELS
from ppcomo.models import list_models
from ppcomo.models.agreement import check_agreement
from ppcomo.models.complexity import count, measure
from ppcomo.utils.arrays import relative_difference
from ppcomo.weights.layout import from_torch_layout

CLASSES = 10
# Taken at collection, before any test registers a model of its own.
NETWORKS = [name for name in list_models() if MODELS[name].make.__module__ != "ppcomo.models"]
# Parameters and GFLOPs at 32 pixels and 100 classes, in the repository that the paper cites.
BASELINES = {
    "ResNeXt50": (14_788_772, 1.50),
    "ResNeXt101": (25_303_204, 2.84),
    "ResNeXt152": (33_343_652, 3.86),
    "SE_ResNet34": (21_498_000, 2.32),
    "SE_ResNet50": (26_262_804, 2.60),
    "SE_ResNet101": (47_527_764, 5.03),
    "SE_ResNet152": (65_045_780, 7.46),
    "InceptionV3": (22_318_148, 6.78),
    "InceptionV4": (41_296_516, 15.01),
    "Xception": (21_013_988, 2.26),
    "WRN_28_10": (36_546_980, None),
}
ABLATIONS = [
    ("VGG11_COMO", {"splits": 3}),
    ("VGG11_COMO", {"split_norm": False}),
    ("VGG11_COMO", {"placement": "all"}),
    ("ResNet18", {"shortcut": "avgpool"}),
    ("ResNet18_COMO", {"splits": 1}),
    ("ResNet18_COMO", {"shortcut": "avgpool", "split_kernel": 1, "splits": 4}),
    ("ResNeXt50_COMO", {"placement": "all"}),
    ("WRN_28_10_COMO", {"shortcut": "avgpool", "placement": "all"}),
]


def counted(name, image_size=32, class_num=100, **options):
    model = MODELS[name]
    blueprint = model.make(model.options(class_num=class_num, image_size=image_size, **options))
    return count(blueprint, image_size, image_size)


def twins(name, **options):
    paddle.seed(0)
    model = randomise_norms(build_model(name, class_num=CLASSES, **options))
    twin = build_model(name, class_num=CLASSES, backend="torch", **options)
    # A new deep network amplifies rounding errors beyond any tolerance. It is calmer with most of
    # its ReLUs open and with weaker residual branches.
    for norm in (it for it in model.sublayers() if isinstance(it, paddle.nn.BatchNorm2D)):
        norm.bias.set_value(norm.bias + 1)
    for block in (it for it in model.sublayers() if isinstance(it, arch.layers.Block)):
        norms = [it for it in block.body.sublayers() if isinstance(it, paddle.nn.BatchNorm2D)]
        norms[-1].weight.set_value(norms[-1].weight * 0.2)
    # The two frameworks would drop different units.
    for layer in [*model.sublayers(), *twin.modules()]:
        if isinstance(layer, paddle.nn.Dropout | torch.nn.Dropout):
            layer.p = 0.0
    weights = arch.get_weights(model)
    torch_arch.set_weights(twin, weights)
    assert_same_arrays(torch_arch.get_weights(twin), weights)
    return model, twin


def assert_same_step(model, twin, images):
    """Logits, gradients and running means of a training step, in float64."""
    labels = np.arange(len(images))
    model.train()
    logits = model(paddle.to_tensor(images))
    paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(labels)).backward()
    expected = twin.train()(torch.tensor(images))
    torch.nn.functional.cross_entropy(expected, torch.tensor(labels)).backward()
    assert relative_difference(logits.numpy(), expected.detach().numpy()) < 1e-9

    state = {name: it.grad.numpy() for name, it in twin.named_parameters()}
    state |= {name: it.numpy() for name, it in twin.named_buffers() if name.endswith("_mean")}
    theirs = from_torch_layout(state, torch_arch.como_layers(twin))
    ours = {
        name: (it if it.stop_gradient else it.grad).numpy()
        for name, it in model.named_parameters()
        if not name.endswith("_variance")  # PyTorch's is unbiased.
    }
    assert ours.keys() == theirs.keys()
    assert max(errors(ours, theirs).values()) < 1e-6


def check_network(name, size, **options):
    model, twin = twins(name, image_size=size, **options)
    is_narrow = options["width"] < 64
    images = np.random.default_rng(0).standard_normal((4, 3, size, size))
    assert check_agreement(model, twin, images[:1].astype("float32")) < 1e-4
    model.to(dtype="float64")
    assert check_agreement(model, twin.double(), images[:1]) < 1e-9
    if is_narrow:  # The width changes the tuned kernels' methods, but not the twins' code.
        assert_same_step(model, twin, images)


@pytest.mark.parametrize("width", [4, pytest.param(64, marks=pytest.mark.full)])
@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize("name", NETWORKS)
def test_network_agrees_with_its_twin(name, size, width):
    check_network(name, size, width=width)


@pytest.mark.parametrize(("name", "options"), ABLATIONS, ids=str)
def test_ablation_agrees_with_its_twin(name, options):
    check_network(name, 32, width=4, **options)


def check_tuned_step(name, size, **options):
    if reason := onednn.unavailable_reason():
        pytest.skip(reason)
    model, _ = twins(name, image_size=size, **options)
    images = np.random.default_rng(0).standard_normal((4, 3, size, size)).astype("float32")
    # Winograd's rounding adds up in the full-size VGG19_COMO, to 10.3 times stock Paddle's.
    factors = FACTORS if options["width"] < 64 else {"float32": 20}
    assert_step_is_right(None, model, images, "float32", factors)


TUNED = [(it, 32, 4) for it in ("VGG11_COMO", "SE_ResNet34_COMO", "WRN_28_10_COMO", "Xception")]
TUNED += [("ResNet50_COMO", 224, 4)]


@pytest.mark.parametrize(
    ("name", "size", "width"), sweep([*product(NETWORKS, [32, 224], [4, 64])], TUNED)
)
def test_a_networks_tuned_step(name, size, width):
    check_tuned_step(name, size, width=width)


@pytest.mark.parametrize(("name", "options"), sweep(ABLATIONS, ABLATIONS[1:4:2]), ids=str)
def test_an_ablations_tuned_step(name, options):
    check_tuned_step(name, 32, width=4, **options)


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_has_the_published_size(name):
    (parameters, gflops), cost = BASELINES[name], counted(name)
    assert cost.parameters == pytest.approx(parameters, rel=0.002)
    assert gflops is None or cost.flops / 1e9 == pytest.approx(gflops, rel=0.005)
    assert counted(name, 224).parameters == pytest.approx(parameters, rel=0.002)


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("ResNet18", {}, 713_076),
        ("ResNet18", {"shortcut": "avgpool"}, 713_076),
        ("ResNet18_COMO", {"splits": 1}, 799_092),
        ("ResNet18_COMO", {}, 896_308),
        ("ResNet18_COMO", {"shortcut": "avgpool", "split_kernel": 1}, 724_276),
        ("ResNet18_COMO", {"shortcut": "avgpool"}, 896_308),
    ],
)
def test_controls_have_the_sizes_of_an_independent_script(name, options, parameters):
    assert counted(name, width=16, **options).parameters == parameters


@pytest.mark.parametrize(
    ("name", "options", "layers"),
    [
        ("VGG13_COMO", {}, 3),
        ("VGG13_COMO", {"placement": "all"}, 9),
        ("ResNeXt50_COMO", {}, 4),
        ("SE_ResNet34_COMO", {}, 3),
        ("WRN_28_10_COMO", {}, 3),
    ],
)
def test_como_goes_where_the_paper_puts_it(name, options, layers):
    como = torch_arch.como_layers(build_model(name, backend="torch", width=4, **options))
    assert len(como) == layers
    assert "VGG" in name or all(layer.endswith(".0.shortcut") for layer in como)


def test_splits_without_batch_norm_have_a_bias_instead():
    model = build_model("VGG11_COMO", width=4, split_norm=False)
    keys = {key for key in arch.get_weights(model) if key.startswith("stage2.0.")}
    assert keys == {"stage2.0.conv.weight", "stage2.0.conv.bias"}


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("InceptionV3", 75, {}),
        ("Xception", 33, {}),
        ("SE_ResNet34_COMO", 37, {"shortcut": "avgpool", "split_norm": False}),
        ("WRN_28_10", 70, {}),
        ("VGG11_COMO", 21, {"splits": 3}),
    ],
)
def test_a_blueprints_cost_is_that_of_the_running_network(name, size, options):
    model = build_model(name, class_num=100, image_size=size, width=6, **options)
    measured, cost = measure(model, size)[""], counted(name, size, width=6, **options)
    assert (cost.parameters, cost.flops) == (measured.parameters, measured.flops)
    assert cost.layers == measured.layers


@pytest.mark.parametrize("size", [8, 74])
def test_inception_refuses_images_that_would_vanish(size):
    with pytest.raises(UserError, match=f"at least {size + 1} pixels"):
        build_model("InceptionV4", image_size=size)
