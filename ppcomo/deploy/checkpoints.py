"""Prediction from trained weights: the answers that an export has to give."""

import numpy as np

from ppcomo.config import Config
from ppcomo.data.transform import Transform
from ppcomo.deploy.classifier import Classifier, preprocess
from ppcomo.deploy.labels import class_names
from ppcomo.engine.trained import Trained
from ppcomo.utils.arrays import log_softmax
from ppcomo.utils.errors import UserError


def classifier_of(trained: Trained) -> Classifier:
    config = trained.config
    count, transforms = config.Arch.class_num, prediction_transforms(config)
    assert count is not None
    names = class_names(config.Infer.PostProcess.class_id_map_file, trained.class_names, count)
    try:  # The transforms have the last word on the size: some evaluate larger than they train.
        shape = preprocess(transforms, noise(config, 1)).shape[1:]
    except UserError as error:
        raise UserError(f"the transforms don't suit Global.image_shape: {error}") from None

    def network(images: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(trained.backend.predict(images)))

    return Classifier(network, transforms, shape, count, names, config.Global.pixel_levels)


def noise(config: Config, count: int) -> np.ndarray:
    """Random pictures of the config's size, the same each time."""
    _, height, width = config.Global.image_shape
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


def prediction_transforms(config: Config) -> list[Transform]:
    """`Infer.transforms`, else those of evaluation."""
    listed = config.Infer.transforms
    return config.evaluation_transforms() if listed is None else listed
