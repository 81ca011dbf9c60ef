"""What tells runs apart: the settings that define one, and its label in the paper's words."""

from collections.abc import Iterable
from typing import Any

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config
from ppcomo.engine.resuming import DATA_PLACES, FREE_SETTINGS
from ppcomo.optimizer import Optimizer
from ppcomo.utils.registry import Component

PLAIN = "plain"
SIZE_OPTIONS = ("width", "stem")
"""They say how large a network is, so a variant shares them with its baseline."""
# The data is told by its content, wherever it lies, and it decides the number of classes.
_DATA_ORIGIN = (*DATA_PLACES, ".download")
_NOT_DEFINING = (*FREE_SETTINGS, "Arch.class_num", "Global.pixel_levels")
CLIPPING = ("clip_norm", "clip_global_norm")
_LATER_DEFAULTS = {
    "Arch.activation": "ReLU",
    "Arch.combine": "Max",
    **{f"Optimizer.{key}": None for key in CLIPPING},
}
"""Older runs lack these settings, so at their defaults they are no part of a run's identity."""
_RECIPE_PARTS = {
    "Loss.Train": ["CELoss"],
    "Optimizer": ["SGD", "Momentum", "Muon", "Adam", "AdamW"],
}
"""These belong to a recipe, which has a table of its own. Any other makes a variant."""


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys. A list stays one value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def defining_settings(config: Config) -> dict[str, Any]:
    """Two configs that agree on these learn the same weights from the same data."""
    return {
        key: value
        for key, value in flatten(config.to_tree()).items()
        if not key.startswith(_NOT_DEFINING)
        and not key.endswith(_DATA_ORIGIN)
        and (key, value) not in _LATER_DEFAULTS.items()
    }


def dataset(config: Config) -> str:
    return config.split("Train").dataset.name


def family(config: Config) -> str:
    return config.Arch.name.removesuffix("_COMO")


def changed_options(config: Config) -> dict[str, Any]:
    """The `Arch` options that are not at their defaults."""
    kind, given = MODELS[config.Arch.name].options, config.Arch.model_extra or {}
    parts = {key: it for key, it in kind.model_validate(given) if isinstance(it, Component)}
    return {
        key: value
        for key, value in (given | parts).items()
        if key not in kind.model_fields or value != kind.model_fields[key].default
    }


def architecture(config: Config) -> str:
    """Such as `plain`, `COMO, 4 splits` or `pooled COMO, 1x1 splits`."""
    options = {k: v for k, v in changed_options(config).items() if k not in SIZE_OPTIONS}
    if isinstance(options.get("activation"), Component):
        del options["activation"]  # A plain network has one too, so it is among the `changes`.
    pooled = options.get("shortcut") == "avgpool" and options.pop("shortcut")
    if not config.Arch.name.endswith("_COMO"):
        words = ["average-pool shortcut" if pooled else PLAIN]
    else:
        splits, size = options.pop("splits", 2), options.pop("split_kernel", 3)
        words = [f"one {size}x{size} split" if splits == 1 else "COMO"]
        words[0] = f"pooled {words[0]}" if pooled else words[0]
        words += [f"{splits} splits"] * (splits > 2)
        words += [f"{size}x{size} splits"] * (splits > 1 and (size != 3 or bool(pooled)))
        words += ["every layer"] * (options.pop("placement", None) == "all")
        words += ["no batch norm"] * (options.pop("split_norm", None) is False)
    words += [
        _in_words(it) if isinstance(it, Component) else f"{k}={it}" for k, it in options.items()
    ]
    return ", ".join(words)


def replaced_parts(config: Config) -> dict[str, Component]:
    """The activation, combination, loss and optimiser that are not the usual ones, by their key."""
    options = changed_options(config).items()
    parts = {f"Arch.{key}": it for key, it in options if isinstance(it, Component)}
    chosen = {"Loss.Train": config.Loss.Train[0], "Optimizer": config.Optimizer}
    return parts | {k: it for k, it in chosen.items() if it and it.name not in _RECIPE_PARTS[k]}


def changes(config: Config) -> list[str]:
    """What any architecture can be trained with, such as `Focal gamma=1.0` or `clip_norm=5.0`."""
    parts = replaced_parts(config)
    words = [_in_words(parts[it]) for it in ("Arch.activation", *_RECIPE_PARTS) if it in parts]
    return words + [f"{key}={it}" for key, it in config.Optimizer or () if key in CLIPPING and it]


def _in_words(part: Component) -> str:
    """Its name, and those of its own settings that are not at their defaults."""
    common = set(Optimizer.model_fields) if isinstance(part, Optimizer) else None
    settings = part.model_dump(mode="json", exclude_defaults=True, exclude=common)
    return _with_settings(part.name, settings)


def _with_settings(name: str, settings: dict[str, Any]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in settings.items())])


def mixing(config: Config) -> list[str]:
    """Such as `mixup`, `mixup alpha=0.2`, or `mixup prob=0.3 or cutmix prob=0.5`."""

    def in_words(name: str, settings: dict[str, Any]) -> str:
        if name == "OpSampler" and settings:
            return " or ".join(map(in_words, settings, settings.values()))
        return _with_settings(name.removesuffix("Operator").lower(), settings)

    return [
        in_words(operator.name, operator.model_dump(mode="json", exclude_defaults=True))
        for operator in config.split("Train").dataset.batch_transform_ops
    ]


def name(config: Config) -> str:
    """The label without the mixing, which a variant shares with its baseline."""
    return ", ".join([architecture(config), *changes(config)])


def variant(config: Config) -> str:
    return ", ".join([name(config), *mixing(config)])


def baselines(configs: Iterable[Config]) -> list[str]:
    """What gains could be measured from."""
    return [PLAIN, *(label for it in configs for label in (architecture(it), name(it)))]
