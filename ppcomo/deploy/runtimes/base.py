"""What a predictor asks of a runtime."""

import logging
from abc import ABC, abstractmethod

import numpy as np

from ppcomo.deploy.manifest import Precision

log = logging.getLogger(__name__)
_PIECE_PIXELS, _PIECE_IMAGES = 2**17, 16


class Runtime(ABC):
    """One thread at a time may call it."""

    name: str

    def __init__(self, precision: Precision, threads: int, *, has_bf16: bool) -> None:
        if precision == "bf16" and not has_bf16:
            log.warning("This processor has no bfloat16 instructions, so the model runs in fp32")
            precision = "fp32"
        self.precision = precision
        self.threads = threads

    def describe(self) -> str:
        return f"{self.name} in {self.precision} on {self.threads} thread{'s' * (self.threads > 1)}"

    def piece_size(self, images: np.ndarray) -> int:
        """How many images one thread should compute at a time: more would only leave the cache."""
        return max(1, min(_PIECE_IMAGES, _PIECE_PIXELS // (images.shape[2] * images.shape[3])))

    @abstractmethod
    def __call__(self, images: np.ndarray) -> np.ndarray:
        """The probabilities for one or more float32 NCHW images."""
