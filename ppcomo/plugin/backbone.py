"""What makes one of our networks behave as a backbone of PaddleClas does."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ppcomo.blueprints.options import PlainOptions
from ppcomo.blueprints.registry import MODELS
from ppcomo.graph.folding import fold_batch_norms
from ppcomo.graph.old_operators import old_operators
from ppcomo.models.loading import fit_weights
from ppcomo.utils.errors import UserError, suggest
from ppcomo.weights.foreign import under_our_names
from ppcomo.weights.formats import WeightsFile, read_weights
from ppcomo.weights.layout import Arrays
from ppcomo.weights.record import Record, network_of

_FEATURES = {"avg_pool": "head.pool", "flatten": "head.pool"}
"""Where PaddleClas's configs stop its own networks, and the same place in ours."""


class Backbone(nn.Layer):
    """Goes before PaddleClas's `TheseusLayer`, and refuses what that would only warn of."""

    is_repped = False
    for_training = True
    ppcomo_image_shape: tuple[int, ...]
    """Of the images that it is exported for."""
    cut_layers: tuple[str, ...] = ()
    """How the keys begin that `stop_after` removed. A file may still hold them."""

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """By default, PaddleClas exports in Paddle 2's format."""
        with nullcontext() if paddle.in_dynamic_mode() else old_operators():
            return super().__call__(*inputs, **options)

    def re_parameterize(self) -> None:
        """PaddleClas calls this on export."""
        fold_batch_norms(self, self.ppcomo_image_shape)
        self.is_repped = True

    def stop_after(self, stop_layer_name: str) -> bool:
        if stop_layer_name not in self._sub_layers and "head" in self._sub_layers:
            stop_layer_name = _FEATURES.get(stop_layer_name, stop_layer_name)
        self._find(stop_layer_name)
        before = dict(self.named_sublayers())
        stopped = super().stop_after(stop_layer_name)
        after = dict(self.named_sublayers())
        self.cut_layers += tuple(f"{k}." for k, it in before.items() if after.get(k) is not it)
        return stopped

    def update_res(self, return_patterns: str | list[str]) -> Any:
        for pattern in [return_patterns] if isinstance(return_patterns, str) else return_patterns:
            self._find(pattern)
        return super().update_res(return_patterns)

    def freeze_befor(self, layer_name: str) -> bool:
        """By a hook: PaddleClas's wrapper would rename the layer's weights."""
        self._find(layer_name).register_forward_post_hook(_detached)
        return True

    def _find(self, pattern: str) -> nn.Layer:
        theseus = next(base for base in type(self).__mro__ if base.__name__ == "TheseusLayer")
        if path := sys.modules[theseus.__module__].parse_pattern_str(pattern, self):
            return path[-1]["layer"]
        raise UserError(f"the network has no layer {pattern}. {suggest(pattern, self._sub_layers)}")

    def load_pretrained(self, path: str, as_a_start: bool) -> None:
        nn.Layer.set_state_dict(self, self._fitted(read_weights(path), as_a_start))

    def fitted_state(self, state: Mapping[str, Any]) -> Arrays:
        """Of a state that PaddleClas has read, what belongs to this network, checked against it."""
        arrays = {key: np.asarray(value) for key, value in state.items()}
        file = WeightsFile(Path("the weights file"), arrays, Record(), torch_layout=False)
        return self._fitted(file, self.for_training)

    def _fitted(self, file: WeightsFile, as_a_start: bool) -> Arrays:
        arrays = self._without_strangers(under_our_names(file, self.state_dict()))
        return fit_weights(self, replace(file, arrays=arrays), fine_tuning=as_a_start)

    def _without_strangers(self, arrays: Arrays) -> Arrays:
        """PaddleClas saves a loss's parameters beside the network's."""
        roots = {*self._sub_layers, *self._parameters, *self._buffers}
        return {
            key: array
            for key, array in arrays.items()
            if key.partition(".")[0] in roots and not key.startswith(self.cut_layers)
        }


def _detached(layer: nn.Layer, inputs: Any, output: Tensor) -> Tensor:
    return output.detach()


def check_stem(model: nn.Layer) -> None:
    """PaddleClas reads `Global.image_shape` only to export, so it may not be the images' size."""
    network, checked = network_of(model) or {}, False
    options, stem = MODELS[network["name"]].options, network.get("stem")

    def check(layer: nn.Layer, inputs: Any) -> None:
        nonlocal checked
        if checked or not layer.training:
            return
        height, width = inputs[0].shape[2:]
        if options.model_construct(image_size=max(height, width)).identity()["stem"] != stem:
            raise UserError(
                f"the training images have {width} x {height} pixels, but Global.image_shape gave "
                f"the network the {stem} stem. Add -o 'Global.image_shape=[3,{height},{width}]', "
                f"or -o Arch.stem={stem} to keep that stem."
            )
        checked = True  # Later batches may have other sizes on purpose.

    if issubclass(options, PlainOptions):
        model.register_forward_pre_hook(check)


def _set_checked_state(model: nn.Layer, state_dict: Any, use_structured_name: bool = True) -> Any:
    state = dict(state_dict)
    for name, layer in model.named_sublayers(include_self=True):
        prefix = f"{name}." if name else ""
        if isinstance(layer, Backbone) and use_structured_name:
            own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
            # A file may be for another member, such as the teacher, but not for none.
            if own or model.state_dict().keys().isdisjoint(state_dict):
                state |= {prefix + key: array for key, array in layer.fitted_state(own).items()}
    return nn.Layer.set_state_dict(model, state, use_structured_name)


def check_weights_of(kind: type) -> None:
    """Make a class load strictly into any of our networks that it is or holds."""
    for alias in ("set_state_dict", "set_dict", "load_dict"):
        setattr(kind, alias, _set_checked_state)


check_weights_of(Backbone)


@cache
def _backbone_class(*bases: type) -> type:
    return type(bases[1].__name__, bases, {})


def as_backbone(model: nn.Layer, theseus: type, kind: type = Backbone) -> nn.Layer:
    """The same model, so with the same names for its weights, as a `TheseusLayer`."""
    model.__class__ = _backbone_class(kind, model.__class__, theseus)
    vars(model).update(vars(theseus()) | vars(model))
    return model
