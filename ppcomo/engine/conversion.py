"""Converting a weights file to another format, checked in both frameworks."""

import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ppcomo.backends import backend_class
from ppcomo.config import Config
from ppcomo.engine.trained import config_for_weights, preprocessing_of
from ppcomo.models import WrongBackend, build_model
from ppcomo.models.agreement import check_agreement
from ppcomo.models.frameworks import framework_of
from ppcomo.models.loading import fit_weights
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import FRAMEWORKS, is_installed
from ppcomo.weights.formats import format_of, read_weights, write_weights
from ppcomo.weights.record import network_of

log = logging.getLogger(__name__)


def convert(config: Config, source: Path, target: Path) -> float | None:
    """Write `target`. Returns the two frameworks' difference, or None if only one could run."""
    with ExitStack() as stack:
        # A GPU's convolutions round to TF32, which would fail the check on right weights.
        for backend in filter(is_installed, FRAMEWORKS):
            stack.enter_context(backend_class(backend).on_cpu())
        return _convert(config, source, target)


def _convert(config: Config, source: Path, target: Path) -> float | None:
    format_of(target)
    file = read_weights(source)
    if target.exists() and target.samefile(file.path):
        raise UserError(f"{target} is the source itself; choose another name")
    config = config_for_weights(file, config)
    models = []
    for backend in filter(is_installed, FRAMEWORKS):
        try:
            models.append(build_model(**config.model_options() | {"backend": backend}))
        except WrongBackend as error:
            log.info("%s", error)
    if not models:
        raise UserError("converting needs Paddle or PyTorch: install the `cpu` or `torch` extra")
    for model in models:
        weights = fit_weights(model, file)
        framework_of(model).set_weights(model, weights)

    difference = None
    if len(models) == len(FRAMEWORKS):
        images = np.random.default_rng(0).standard_normal((2, *config.Global.image_shape))
        difference = check_agreement(models[0], models[1], images.astype(np.float32))
    facts = {"network": network_of(model), "class_num": config.Arch.class_num, "checkpoint": None}
    record = file.record.model_copy(update=facts | {"preprocessing": preprocessing_of(file)})
    write_weights(target, weights, framework_of(model).como_layers(model), record)
    return difference
