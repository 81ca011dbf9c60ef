"""PaddleClas's own backbones, expanded into COMO."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from paddle import nn

from ppcomo.arch import como_layers, get_weights
from ppcomo.graph.expansion import expand
from ppcomo.graph.folding import own_batch_norms
from ppcomo.graph.tracing import evaluating, noise, trace
from ppcomo.models.loading import fit_weights
from ppcomo.plugin.backbone import Backbone, as_backbone
from ppcomo.utils.errors import UserError
from ppcomo.weights.formats import WeightsFile
from ppcomo.weights.layout import Arrays
from ppcomo.weights.splitting import expanded_weights

log = logging.getLogger(__name__)


class Expanded(Backbone):
    """Loads its own weights, and those of the plain network."""

    moved: dict[str, str]
    """Where each convolution and batch norm of the plain network is now, if in a COMO layer."""

    def re_parameterize(self) -> None:
        """A block that merges its branches on export, as RepVGG's do, can't merge a maximum."""
        for layer in self.sublayers():
            if hasattr(layer, "re_parameterize") and como_layers(layer):
                layer.re_parameterize = lambda: None

    def _fitted(self, file: WeightsFile, as_a_start: bool) -> Arrays:
        name, arrays = self.ppcomo_network["name"], self._without_strangers(file.arrays)
        if expanded := self._from_plain(arrays):
            log.info("Expanded the plain network's weights into %s, keeping its function", name)
        return fit_weights(self, replace(file, arrays=expanded or arrays), fine_tuning=as_a_start)

    def _from_plain(self, arrays: Arrays) -> Arrays | None:
        layers, own, renamed = como_layers(self), get_weights(self), {}
        if not all(f"{name}.weight" in arrays for name in layers):
            return None
        for key, array in arrays.items():
            layer, _, kind = key.rpartition(".")
            renamed[f"{self.moved[layer]}.{kind}" if layer in self.moved else key] = array
        for name in layers:
            if f"{name}.bn.bias" not in own:  # The splits differ by their bias, so they have one.
                zeros = np.zeros(len(arrays[f"{name}.weight"]), np.float32)
                renamed.setdefault(f"{name}.conv.bias", zeros)
        return expanded_weights(renamed, own, layers)


def expanded_backbone(
    factory: Callable[..., nn.Layer],
    name: str,
    options: dict[str, Any],
    shape: tuple[int, ...],
    theseus: type,
) -> nn.Layer:
    """What `factory` builds for images of that shape, expanded.

    Its layers are cut and hooked afterwards: PaddleClas's hooks would stay with the original.
    """
    splits, stages = options.pop("splits", 2), options.pop("return_stages", None)
    patterns, frozen, last = (
        options.pop(key, None) for key in ("return_patterns", "freeze_befor", "stop_after")
    )
    plain, images = factory(**options), noise((1, *shape))
    try:
        wider = expand(plain, splits, (shape[1], shape[2]))
    except UserError as error:
        raise UserError(f"{name} can't be built for Global.image_shape: {error}") from None
    model = as_backbone(wider, theseus, Expanded)
    model.ppcomo_network, model.moved = {"name": name, "splits": splits}, {}
    names = {layer: name for name, layer in plain.named_sublayers()}
    norms = {names[conv]: names[it] for conv, it in own_batch_norms(trace(plain, images)).items()}
    for site in model.expanded_layers:
        model.moved[site] = f"{site}.conv"
        if site in norms:
            model.moved[norms[site]] = f"{site}.bn"

    if stages and not patterns:  # Only the factory knows which layers its stages are.
        with evaluating(probe := factory(**options, return_stages=stages)):
            _, *patterns = probe(images)
    if last:
        model.stop_after(last)
    if frozen:
        model.freeze_befor(frozen)
    if patterns:
        model.update_res(patterns)
    return model
