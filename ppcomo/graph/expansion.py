"""COMO for a network that is already trained."""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ppcomo.arch import como_layers, set_weights
from ppcomo.arch.como import COMO
from ppcomo.arch.layers import ConvNormAct
from ppcomo.blueprints.activations import IDENTITY
from ppcomo.blueprints.registry import MODELS
from ppcomo.graph.folding import own_batch_norms, unit_weights, without_norm
from ppcomo.graph.interception import tensors_in
from ppcomo.graph.reductions import conv_calls, reduction_layers
from ppcomo.graph.tracing import Call, evaluating, noise, trace
from ppcomo.utils.arrays import relative_difference
from ppcomo.utils.errors import UserError, suggest
from ppcomo.utils.logs import showing_info
from ppcomo.utils.settings import validate
from ppcomo.weights.record import network_of
from ppcomo.weights.splitting import split_unit

log = logging.getLogger(__name__)
TOLERANCE = 5e-3
"""Of the final check. Rounding alone separates the two networks, but a GPU's TF32 rounds a lot."""


def expand(
    model: nn.Layer,
    splits: int = 2,
    image_size: int | tuple[int, int] = 224,
    layers: str | Sequence[str] | None = None,
) -> nn.Layer:
    """A copy of `model` that computes the same function, with COMO at its reduction layers.

    They are found by running the model on one image of `image_size` (or height and width).
    `layers` names them instead: each a `Conv2D`, or a layer that holds just one. What was
    replaced is logged, and listed in the copy's `expanded_layers`.
    """
    if not isinstance(model, nn.Layer):
        raise UserError(f"expand takes a paddle.nn.Layer, not {type(model).__name__}")
    if type(splits) is not int or splits < 1:
        raise UserError(f"splits should be a whole number from 1, not {splits!r}")
    images = _probe(model, image_size)
    expected = _outputs(model, images)
    graph = trace(model, images)
    chosen = reduction_layers(graph) if layers is None else _named(model, conv_calls(graph), layers)
    if not chosen:
        already = " It has COMO layers already." if como_layers(model) else ""
        raise UserError(
            "found no reduction layer: no projection shortcut, and no convolution after the stem "
            f"that raises the channels and strides or follows a pool.{already} Name the "
            "convolutions to expand, as `layers=[...]`."
        )

    norms = own_batch_norms(graph)
    sites = [_site(model, call, norms) for call in {id(it.layer): it for it in chosen}.values()]
    # Given as already copied, a new layer takes the old one's place wherever that is referred to.
    replacements = {id(old): new for site in sites for old, new in _replacements(site, splits)}
    wider = copy.deepcopy(model, replacements)
    wider.expanded_layers = [site.name for site in sites]
    wider.ppcomo_network = _variant(model, splits) if layers is None else None
    listed = ", ".join(wider.expanded_layers)
    pairs = zip(_outputs(wider, images), expected, strict=True)
    if any(not relative_difference(*pair) <= TOLERANCE for pair in pairs):
        raise UserError(
            f"COMO at {listed} would change the model's output. Either that is random or not "
            "finite in evaluation mode, or one of these is no ordinary convolution; name the "
            "others as `layers=[...]`."
        )
    with showing_info():  # The report is part of the result.
        log.info("Expanded into COMO with %d splits: %s", splits, listed)
    return wider


@dataclass(frozen=True)
class _Site:
    """A convolution to replace, with the batch norm that belongs to it alone."""

    name: str
    conv: nn.Conv2D
    norm: nn.Layer | None
    unit: ConvNormAct | None
    """Our own layer around the two, which is replaced whole."""


def _site(model: nn.Layer, call: Call, norms: dict[nn.Layer, nn.Layer]) -> _Site:
    parent_name = call.name.rpartition(".")[0]
    parent = dict(model.named_sublayers(include_self=True))[parent_name]
    if type(parent) is ConvNormAct:
        norm = None if isinstance(parent.bn, nn.Identity) else parent.bn
        return _Site(parent_name, call.layer, norm, parent)
    return _Site(call.name, call.layer, norms.get(call.layer), None)


def _replacements(site: _Site, splits: int) -> Iterator[tuple[nn.Layer, nn.Layer]]:
    como = _como(site, splits)
    yield site.unit or site.conv, como
    if site.norm and not site.unit:
        yield site.norm, without_norm(site.norm)


def _como(site: _Site, splits: int) -> COMO:
    conv, norm = site.conv, site.norm
    channels, _, *kernel = conv.weight.shape
    geometry = {key: getattr(conv, f"_{key}") for key in ("padding", "dilation", "padding_mode")}
    if kernel == [1, 1] and (isinstance(conv._padding, str) or not np.any(conv._padding)):
        kernel, geometry = [3, 3], {"padding": 1}

    weights = unit_weights(conv, norm)
    como = COMO(
        conv._in_channels,
        channels,
        1,
        splits=splits,
        batch_norm=False,
        groups=conv._groups,
        activation=site.unit.activation if site.unit else IDENTITY,
    )
    como.conv = nn.Conv2D(
        *(conv._in_channels, splits * channels, kernel, conv._stride),
        **geometry,
        groups=conv._groups,
        bias_attr=None if "conv.bias" in weights else False,
    )
    if norm:
        como.bn = nn.BatchNorm2D(splits * channels, norm._momentum, norm._epsilon)
        como.bn._use_global_stats = norm._use_global_stats or None
    if conv.weight.dtype != paddle.float32:
        como.to(dtype=conv.weight.dtype)
    set_weights(como, split_unit(weights, splits, conv._groups, tuple(kernel)))
    como.training = conv.training
    _train_alike(como.conv, conv)
    if norm:
        _train_alike(como.bn, norm)
    return como


def _train_alike(new: nn.Layer, old: nn.Layer) -> None:
    """Keep the mode, what is frozen, and each parameter's name, rate and weight decay."""
    new.training = old.training
    for name in ("weight", "bias"):
        if (ours := getattr(new, name)) is not None and (theirs := getattr(old, name)) is not None:
            ours.name = paddle.utils.unique_name.generate(f"{theirs.name}_como")
            ours.stop_gradient, ours.need_clip = theirs.stop_gradient, theirs.need_clip
            ours.optimize_attr, ours.regularizer = dict(theirs.optimize_attr), theirs.regularizer


def _named(model: nn.Layer, calls: list[Call], names: str | Sequence[str]) -> list[Call]:
    layers = dict(model.named_sublayers())
    convs = {id(it.layer): it for it in calls if isinstance(it.layer, nn.Conv2D)}
    chosen = []
    for name in [names] if isinstance(names, str) else names:
        if name not in layers:
            raise UserError(f"the model has no layer {name}. {suggest(str(name), layers)[:300]}")
        inside = [convs[id(it)] for it in layers[name].sublayers(True) if id(it) in convs]
        if len(inside) != 1:
            raise UserError(f"{name} should run one plain Conv2D, but runs {len(inside)}")
        chosen += inside
    return chosen


def _probe(model: nn.Layer, image_size: int | tuple[int, int]) -> Tensor:
    convs = [layer for layer in model.sublayers() if isinstance(layer, nn.Conv2D)]
    if not convs:
        raise UserError("found no reduction layer: the model holds no Conv2D")
    if any(conv._data_format != "NCHW" for conv in convs):
        raise UserError("COMO needs the data format NCHW; build the model with that")
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    # The first convolution to be made is not always the one that reads the image.
    stems = (it for it in convs if convs[0]._in_channels > 4 and it._in_channels == 3)
    stem = next(stems, convs[0])
    return noise((1, stem._in_channels, *size), stem.weight.dtype)


def _outputs(model: nn.Layer, images: Tensor) -> list[np.ndarray]:
    try:
        with evaluating(model), paddle.no_grad():
            return [it.numpy().astype(np.float64) for it in tensors_in(model(images))]
    except (ValueError, RuntimeError, AssertionError) as error:
        raise UserError(
            f"the model doesn't run on images of shape {list(images.shape)}; pass the "
            "`image_size` that it was made for"
        ) from error


def _variant(model: nn.Layer, splits: int) -> dict[str, Any] | None:
    """What `build_model` records of the COMO variant of one of our networks."""
    options = dict(network_of(model) or {})
    if (name := f"{options.pop('name', '')}_COMO") not in MODELS.entries:
        return None
    return {"name": name, **validate(MODELS[name].options, options | {"splits": splits}).identity()}
