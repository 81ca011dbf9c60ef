"""Activations, which `Arch.activation` picks by name."""

from typing import Any

from ppcomo.utils.registry import Component, Components


class Activation(Component):
    def __call__(self, x: Any, xp: Any) -> Any:
        """`xp` is the module `paddle` or `torch`. Don't write to `x`, which others may read."""
        raise NotImplementedError


ACTIVATIONS = Components("activation", __name__, Activation, ["__call__"])


@ACTIVATIONS.register
class ReLU(Activation):
    def __call__(self, x: Any, xp: Any) -> Any:
        return xp.nn.functional.relu(x)


@ACTIVATIONS.register
class Identity(Activation):
    def __call__(self, x: Any, xp: Any) -> Any:
        return x


RELU, IDENTITY = ReLU(), Identity()
