"""Which settings make a run the run that it is."""

from typing import Any

from ppcomo.config import Config
from ppcomo.engine.resuming import DATA_PLACES, FREE_SETTINGS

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
