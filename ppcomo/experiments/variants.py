"""What tells runs apart: the settings that define one, and its label in the paper's words."""

from typing import Any

from ppcomo.blueprints.registry import MODELS
from ppcomo.config import Config
from ppcomo.engine.resuming import DATA_PLACES, FREE_SETTINGS

PLAIN = "plain"
SIZE_OPTIONS = ("width", "stem")
"""They say how large a network is, so a variant shares them with its baseline."""
# The data is told by its content, wherever it lies, and it decides the number of classes.
_DATA_ORIGIN = (*DATA_PLACES, ".download")
_NOT_DEFINING = (*FREE_SETTINGS, "Arch.class_num", "Global.pixel_levels")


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
        if not key.startswith(_NOT_DEFINING) and not key.endswith(_DATA_ORIGIN)
    }


def dataset(config: Config) -> str:
    return config.split("Train").dataset.name


def family(config: Config) -> str:
    return config.Arch.name.removesuffix("_COMO")


def changed_options(config: Config) -> dict[str, Any]:
    """The `Arch` options that are not at their defaults."""
    fields = MODELS[config.Arch.name].options.model_fields
    return {
        key: value
        for key, value in (config.Arch.model_extra or {}).items()
        if key not in fields or value != fields[key].default
    }


def architecture(config: Config) -> str:
    """Such as `plain`, `COMO, 4 splits` or `pooled COMO, 1x1 splits`."""
    options = {k: v for k, v in changed_options(config).items() if k not in SIZE_OPTIONS}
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
    return ", ".join([*words, *(f"{key}={value}" for key, value in options.items())])


def mixing(config: Config) -> list[str]:
    """Such as `mixup`, `mixup alpha=0.2`, or `mixup prob=0.3 or cutmix prob=0.5`."""

    def in_words(name: str, settings: dict[str, Any]) -> str:
        if name == "OpSampler" and settings:
            return " or ".join(map(in_words, settings, settings.values()))
        name = name.removesuffix("Operator").lower()
        return " ".join([name, *(f"{key}={value}" for key, value in settings.items())])

    return [
        in_words(operator.name, operator.model_dump(mode="json", exclude_defaults=True))
        for operator in config.split("Train").dataset.batch_transform_ops
    ]


def variant(config: Config) -> str:
    return ", ".join([architecture(config), *mixing(config)])
