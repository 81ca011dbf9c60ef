"""The size and the work of any registered network."""

from typing import Any

from ppcomo.blueprints.cost import Cost, count
from ppcomo.frameworks import framework_name
from ppcomo.models import MODELS
from ppcomo.settings import validate


def network_cost(name: str, size: tuple[int, int], options: dict[str, Any]) -> Cost | None:
    """A blueprint is counted unbuilt, without a framework. None for a user's PyTorch module."""
    model = MODELS[name]
    checked = validate(model.options, {"image_size": max(size), **options})
    network = model.make(checked)
    if isinstance(network, dict):
        return count(network, *size)
    if framework_name(network) != "paddle":
        return None
    from ppcomo.arch.complexity import measure

    return measure(network, checked.image_size)[""]
