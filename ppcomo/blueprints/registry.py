"""The networks by name. Each module of this package registers its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import create_model

from ppcomo.blueprints.options import ComoOptions, Options, PlainOptions
from ppcomo.blueprints.parts import Blueprint
from ppcomo.utils.registry import Registry


@dataclass(frozen=True)
class Model:
    options: type[Options]
    make: Callable[[Any], Any]
    """Validated options -> a blueprint, or one framework's model."""


MODELS = Registry[Model]("model", "ppcomo.blueprints")


def register_network[Plain: PlainOptions](
    name: str, draw: Callable[[Plain], Blueprint], options: type[Plain], *, como: bool = True
) -> None:
    """Register a blueprint as `name` and, if `como`, its variant as `name_COMO`."""
    MODELS.add(name, Model(create_model(name, __base__=options), draw), draw.__module__)
    if como:
        with_como: Any = create_model(f"{name}_COMO", __base__=(ComoOptions, options))
        MODELS.add(f"{name}_COMO", Model(with_como, draw), draw.__module__)
