"""Ways to make one map of a COMO layer's splits, which `Arch.combine` picks by name."""

from functools import reduce
from typing import Any

from ppcomo.utils.registry import Component, Components


class Combination(Component):
    def __call__(self, splits: list[Any], xp: Any) -> Any:
        """`splits` are NCHW maps of one shape, and `xp` is the module `paddle` or `torch`."""
        raise NotImplementedError


COMBINATIONS = Components("combination", __name__, Combination, ["__call__"])


@COMBINATIONS.register
class Max(Combination):
    def __call__(self, splits: list[Any], xp: Any) -> Any:
        return reduce(xp.maximum, splits)


MAX = Max()
