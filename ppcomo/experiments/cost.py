"""The size and the work of a config's network."""

from ppcomo.blueprints.cost import Cost, count
from ppcomo.config import Config
from ppcomo.experiments.published import DATASETS
from ppcomo.frameworks import framework_name
from ppcomo.models import MODELS
from ppcomo.settings import validate


def cost_of(config: Config) -> Cost | None:
    """Counted from the blueprint, so without a framework. None for a user's own PyTorch module."""
    published = DATASETS.get(config.split("Train").dataset.name)
    classes = config.Arch.class_num or (published.classes if published else None)
    options = {**(config.Arch.model_extra or {}), "image_size": config.image_size}
    model = MODELS[config.Arch.name]
    network = model.make(validate(model.options, {**options, "class_num": classes}))
    if isinstance(network, dict):
        return count(network, *config.Global.image_shape[1:])
    if framework_name(network) != "paddle":
        return None
    from ppcomo.arch.complexity import measure

    measured = measure(network, config.image_size)[""]
    return Cost(measured.parameters, measured.flops)
