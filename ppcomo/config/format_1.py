"""The config of a run that was stored in format 1."""

from typing import Any


def upgraded(tree: dict[str, Any]) -> dict[str, Any]:
    """With the settings that it lacks at the values that describe how it was trained."""
    settings = tree.get("Global")
    if not isinstance(settings, dict) or "precise_bn" in settings:
        return tree
    then = {"transforms": "crop_and_flip", "precise_bn": False, "mirror_head": False}
    ema = tree.get("EMA")
    return tree | {
        "Global": then | settings,
        "EMA": {"warmup": False} | ema if isinstance(ema, dict) else ema,
    }
