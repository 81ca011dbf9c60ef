"""Our networks inside PaddleClas, with no edit to it."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from ppcomo.config.paddleclas import NO_WEIGHTS, without_neutral
from ppcomo.models import build_model, list_models
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import require

__all__ = ["register"]

_ARCH_MODULES = {"ppcls": "ppcls.arch", "paddleclas": "paddleclas.ppcls.arch"}
"""A checkout's package and the wheel's, with the module in which each looks a backbone up."""
_FOR_THE_ENGINE = ("infer_add_softmax", "infer_output_key", "infer_model_name", "is_rec")
_FOR_THESEUS = ("return_patterns", "return_stages", "freeze_befor", "stop_after")
_BUILDING: ContextVar[tuple[Mapping[str, Any], str]] = ContextVar("building", default=({}, "train"))
"""While PaddleClas's `build_model` runs: its config's `Global` section, and its mode."""


def register(package: str | None = None) -> list[str]:
    """Make our networks backbones of PaddleClas, and return their names.

    A name that PaddleClas has already, such as ResNet50, stays its own. `package` is `ppcls` (a
    checkout on `sys.path`) or `paddleclas` (the wheel); by default, each that can be imported.
    """
    packages = [name for name in _ARCH_MODULES if package in (None, name) and _is_package(name)]
    if not packages:
        raise UserError(
            "PaddleClas can't be imported. Put a checkout of it on PYTHONPATH, or install the "
            "paddleclas wheel as docs/paddleclas.md says."
        )
    require("paddle")
    from ppcomo.plugin.backbone import check_weights_of

    registered = set()
    for top in packages:
        arch = importlib.import_module(_ARCH_MODULES[top])
        homes = (arch, arch.backbone, importlib.import_module(top))
        for name in list_models():
            taken = [getattr(home, name) for home in homes if hasattr(home, name)]
            if all(getattr(it, "__module__", None) == __name__ for it in taken):
                registered.add(name)
                for home in homes:
                    setattr(home, name, _factory(name, arch))
        _wrap_build_model(arch)
        for container in (arch.RecModel, arch.DistillationModel):
            check_weights_of(container)
    return [name for name in list_models() if name in registered]


def _is_package(name: str) -> bool:
    """A checkout has a paddleclas.py too, which can't be imported."""
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin and spec.submodule_search_locations)


def _factory(name: str, arch: ModuleType) -> Callable[..., Any]:
    def make(pretrained: bool | str | None = False, **given: Any) -> Any:
        from ppcomo.plugin.backbone import as_backbone, check_stem

        settings, mode = _BUILDING.get()
        training, replaced_later = mode == "train", bool(settings.get("pretrained_model"))
        if pretrained is True and not replaced_later:
            raise UserError(f"{name}: `pretrained: True` {NO_WEIGHTS}")
        options = {k: v for k, v in without_neutral(given).items() if k not in _FOR_THE_ENGINE}
        surgery = {key: options.pop(key, None) for key in _FOR_THESEUS}
        stem_is_implied = not (options.get("stem") or options.get("image_size"))
        if shape := settings.get("image_shape"):
            options.setdefault("image_size", max(shape[1:]))
        model = as_backbone(build_model(name, **options), arch.TheseusLayer, training=training)
        if any(it is not None for it in surgery.values()):
            if not hasattr(model, "init_net"):
                raise UserError(f"{name}: {', '.join(surgery)} need PaddleClas 2.6")
            stages = [stage for stage in model._sub_layers if stage.startswith("stage")]
            model.init_net(stages, **surgery)
        if stem_is_implied and settings and training and not settings.get("checkpoints"):
            check_stem(model)
        if pretrained and pretrained is not True:
            model.load_pretrained(pretrained, as_a_start=training or replaced_later)
        return model

    make.__name__ = make.__qualname__ = name
    return make


@cache
def _wrap_build_model(arch: ModuleType) -> None:
    """PaddleClas hands a factory neither the image size nor the mode, so a wrapper notes them.

    It replaces the function's code, not its name, so that earlier imports of it are wrapped too.
    """
    function = arch.build_model
    original = FunctionType(function.__code__, vars(arch), argdefs=function.__defaults__)

    def wrapper(config: Any, mode: str = "train", *, original: Any, building: Any) -> Any:
        token = building.set((config.get("Global") or {}, mode))
        try:
            return original(config, mode)
        finally:
            building.reset(token)

    function.__code__, function.__defaults__ = wrapper.__code__, wrapper.__defaults__
    function.__kwdefaults__ = {"original": original, "building": _BUILDING}
