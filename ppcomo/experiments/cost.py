"""The size and the work of a config's network."""

from ppcomo.blueprints.cost import Cost
from ppcomo.config import Config
from ppcomo.cost import network_cost
from ppcomo.experiments.published import DATASETS


def cost_of(config: Config) -> Cost | None:
    published = DATASETS.get(config.split("Train").dataset.name)
    classes = config.Arch.class_num or (published.classes if published else None)
    options = {**(config.Arch.model_extra or {}), "class_num": classes}
    return network_cost(config.Arch.name, config.Global.image_shape[1:], options)
