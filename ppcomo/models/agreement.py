"""The cross-framework check: a Paddle model and its PyTorch twin, layer by layer."""

from typing import Any

import numpy as np

from ppcomo.models.frameworks import framework_of
from ppcomo.utils.arrays import relative_difference
from ppcomo.utils.errors import RunError

TOLERANCES = {np.dtype("float32"): 1e-4, np.dtype("float64"): 1e-9}


class Disagreement(RunError):
    pass


def check_agreement(model: Any, twin: Any, images: np.ndarray) -> float:
    """The relative difference of the logits. If it is too large, name the first layer at fault."""
    ours, theirs = (framework_of(it).trace(it, images) for it in (model, twin))
    differences = {
        name: relative_difference(output, theirs[name])
        for name, output in ours.items()
        if name in theirs
    }
    tolerance = TOLERANCES[images.dtype]
    if differences[""] <= tolerance:
        return differences[""]
    layer = next(name for name, gap in differences.items() if not gap <= tolerance)
    raise Disagreement(
        f"Paddle and PyTorch disagree: the logits differ by {differences['']:.1e} (allowed: "
        f"{tolerance:.0e}). The first layer to differ is {layer or 'the last'}, "
        f"by {differences[layer]:.1e}."
    )
