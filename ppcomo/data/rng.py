"""Random numbers that depend only on the seed, the epoch and the image.

So a run is the same whatever the number of workers, and wherever it was stopped and resumed.
"""

from dataclasses import dataclass

import numpy as np


def _scramble(keys: np.ndarray) -> np.ndarray:
    """SplitMix64. numpy's generators can't give one stream an image for a whole batch at once."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


@dataclass
class BatchRng:
    """One stream of random numbers for each image of a batch; every call draws one from each."""

    keys: np.ndarray
    epoch: int
    lifelong_keys: np.ndarray
    """Like `keys`, but the same in every epoch."""

    @classmethod
    def of(cls, seed: int, epoch: int, indices: np.ndarray) -> "BatchRng":
        now, lifelong = _scramble(
            np.array([seed << 32 | epoch, (seed << 32) + 2**32 - 1], np.uint64)
        )
        return cls(now ^ indices.astype(np.uint64), epoch, lifelong ^ indices.astype(np.uint64))

    def uniform(self, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        self.keys = _scramble(self.keys)
        return low + (high - low) * 2.0**-53 * (self.keys >> np.uint64(11))

    def alternating(self) -> np.ndarray:
        """A coin toss for each image that comes out the other way in the next epoch."""
        self.lifelong_keys = _scramble(self.lifelong_keys)
        return self.lifelong_keys % 2 == self.epoch % 2

    def below(self, limit: int) -> np.ndarray:
        return (self.uniform() * limit).astype(np.intp)

    def generators(self) -> list[np.random.Generator]:
        """A full generator for each image, for transforms that go image by image."""
        self.keys = _scramble(self.keys)
        return [np.random.default_rng(key) for key in self.keys.tolist()]
