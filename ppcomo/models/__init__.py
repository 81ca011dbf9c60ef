"""Networks by name: register, list and build them."""

import fnmatch
import inspect
import re
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, create_model

from ppcomo.blueprints.options import Options, PlainOptions
from ppcomo.blueprints.parts import with_activation
from ppcomo.blueprints.registry import MODELS, Model, register_network
from ppcomo.models.frameworks import framework
from ppcomo.models.loading import load_weights, save_weights
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import framework_name
from ppcomo.utils.settings import validate

__all__ = [
    "WrongBackend",
    "build_model",
    "list_models",
    "load_weights",
    "register_model",
    "register_network",
    "save_weights",
]


class WrongBackend(UserError):
    pass


def register_model[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Make `factory(class_num, image_size, **options)` usable as `Arch.name`.

    It returns a Paddle layer, a PyTorch module, or a blueprint, which serves both backends.
    """
    parameters = inspect.signature(factory).parameters.values()
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    fields: dict[str, Any] = {
        name: (Any, ... if p.default is p.empty else p.default)
        for name, p in named.items()
        if name not in Options.model_fields
    }

    class Base(Options):
        model_config = ConfigDict(extra="allow" if takes_any else "forbid")

    def make(options: Options) -> Any:
        return factory(**{key: value for key, value in options if takes_any or key in named})

    name, make.__module__ = factory.__name__, factory.__module__
    list_models()  # Loads ours, so that a name that is taken is refused here and not later.
    MODELS.add(name, Model(create_model(name, __base__=Base, **fields), make), make.__module__)
    return factory


def list_models(pattern: str = "*") -> list[str]:
    """The registered names that match a shell-style pattern, shallow networks first."""

    def natural(name: str) -> list[str]:
        return [piece.zfill(6) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]

    return sorted(fnmatch.filter(MODELS.entries, pattern), key=natural)


def build_model(name: str, *, backend: str = "paddle", **options: Any) -> Any:
    """A new network that takes NCHW float32 images and returns logits.

    Every network takes `class_num` (1000) and `image_size` (224); docs/models.md has the rest.
    """
    entry = MODELS[name]
    checked = validate(entry.options, options)
    model = entry.make(checked)
    if isinstance(model, dict):
        if isinstance(checked, PlainOptions):
            model = with_activation(model, checked.activation)
        model = framework(backend).build(model)
    elif (made_for := framework_name(model)) != backend:
        raise WrongBackend(f"{name} is a {made_for} model, but the backend is {backend}")
    model.ppcomo_network = {"name": name, **checked.identity()}
    return model
