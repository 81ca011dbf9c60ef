"""COMO networks and the tuned kernels inside PaddleClas, with no edit to it."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

from ppcomo.blueprints.options import Options
from ppcomo.config.paddleclas import NO_WEIGHTS, without_neutral
from ppcomo.models import build_model, list_models
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import require

__all__ = ["accelerating", "register"]

_ARCH_MODULES = {"ppcls": "ppcls.arch", "paddleclas": "paddleclas.ppcls.arch"}
"""A checkout's package and the wheel's, with the module in which each looks a backbone up."""
_FOR_THE_ENGINE = ("infer_add_softmax", "infer_output_key", "infer_model_name", "is_rec")
_FOR_THESEUS = ("return_patterns", "return_stages", "freeze_befor", "stop_after")
_BUILDING: ContextVar[tuple[Mapping[str, Any], str]] = ContextVar("building", default=({}, "train"))
"""While PaddleClas's `build_model` runs: its config's `Global` section, and its mode."""
_ACCELERATING = ContextVar("accelerating", default=False)


def register(package: str | None = None) -> list[str]:
    """Make our networks backbones of PaddleClas, and return their names.

    A name that PaddleClas has already, such as ResNet50, stays its own. Each of its backbones also
    gets a `_COMO` variant, unless we have one of that name. `package` is `ppcls` (a checkout on
    `sys.path`) or `paddleclas` (the wheel); by default, each that can be imported.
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
        theirs = {
            f"{name}_COMO": _expanding_factory(name, arch)
            for name, it in vars(arch.backbone).items()
            if getattr(it, "__module__", "").startswith(f"{arch.backbone.__name__}.")
        }
        ours = {name: _factory(name, arch) for name in list_models()}
        for name, factory in (theirs | ours).items():
            taken = [getattr(home, name) for home in homes if hasattr(home, name)]
            if all(getattr(it, "__module__", None) == __name__ for it in taken):
                registered.add(name)
                factory.__name__ = factory.__qualname__ = name
                for home in homes:
                    setattr(home, name, factory)
        _wrap_build_model(arch)
        for container in (arch.RecModel, arch.DistillationModel):
            check_weights_of(container)
    return [name for name in list_models() if name in registered]


@contextmanager
def accelerating() -> Iterator[None]:
    """After `register`: what PaddleClas's engine builds in this block runs on the tuned kernels."""
    token = _ACCELERATING.set(True)
    try:
        yield
    finally:
        _ACCELERATING.reset(token)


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
        model = as_backbone(build_model(name, **options), arch.TheseusLayer)
        side = options.get("image_size", Options().image_size)
        model.for_training, model.ppcomo_image_shape = training, tuple(shape or (3, side, side))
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

    return make


def _expanding_factory(plain: str, arch: ModuleType) -> Callable[..., Any]:
    def make(pretrained: bool | str | None = False, **options: Any) -> Any:
        from ppcomo.plugin.expanded import expanded_backbone

        settings, mode = _BUILDING.get()
        if pretrained is True:  # Their factory knows where its weights are.
            options["pretrained"] = True
        shape = tuple(settings.get("image_shape") or (3, 224, 224))
        factory = getattr(arch.backbone, plain)
        model = expanded_backbone(factory, f"{plain}_COMO", options, shape, arch.TheseusLayer)
        model.for_training = mode == "train"
        if pretrained and pretrained is not True:
            if str(pretrained).startswith(("http://", "https://")):
                pretrained = _download(arch, str(pretrained))
            as_a_start = model.for_training or bool(settings.get("pretrained_model"))
            model.load_pretrained(pretrained, as_a_start)
        return model

    return make


def _download(arch: ModuleType, url: str) -> str:
    downloads = importlib.import_module("..utils.download", arch.__name__)
    return downloads.get_weights_path_from_url(url)


def _build(arch: ModuleType, original: Callable[..., Any], config: Any, mode: str) -> Any:
    settings = config.get("Global") or {}
    token = _BUILDING.set((settings, mode))
    try:
        model = original(config, mode)
    finally:
        _BUILDING.reset(token)
    if mode == "export" or not _ACCELERATING.get():
        return model
    from ppcomo.plugin.engine import accelerated

    return accelerated(model, settings, arch)


@cache
def _wrap_build_model(arch: ModuleType) -> None:
    """PaddleClas hands a factory neither the image size nor the mode, so a wrapper notes them.

    It replaces the function's code, not its name, so that earlier imports of it are wrapped too.
    """
    function = arch.build_model
    original = FunctionType(function.__code__, vars(arch), argdefs=function.__defaults__)

    def wrapper(config: Any, mode: str = "train", *, build: Any) -> Any:
        return build(config, mode)

    function.__code__, function.__defaults__ = wrapper.__code__, wrapper.__defaults__
    function.__kwdefaults__ = {"build": partial(_build, arch, original)}
