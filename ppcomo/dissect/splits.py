"""Which split of each COMO layer supplies the maximum."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppcomo.dissect.images import Images
from ppcomo.dissect.probe import Probe


def winners(responses: Sequence[np.ndarray]) -> np.ndarray:
    """The highest split at each place. A tie goes to the first."""
    best, winner = responses[0], np.zeros(responses[0].shape, np.int16)
    for split, response in enumerate(responses[1:], start=1):
        np.maximum(winner, (response > best) * np.int16(split), out=winner)
        best = np.maximum(best, response)
    return winner


@dataclass(frozen=True)
class WinCounts:
    counts: np.ndarray
    """Channels x splits: the positions, in all images, that each has won."""

    @property
    def shares(self) -> np.ndarray:
        """Of the whole layer, for each split."""
        return self.counts.sum(axis=0) / self.counts.sum()

    @property
    def channel_shares(self) -> np.ndarray:
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    @property
    def median_lead(self) -> float:
        """The share of a channel's leading split: an even total can hide one-sided channels."""
        return np.median(self.channel_shares.max(axis=1)).item()

    @property
    def idle_channels(self) -> list[int]:
        """Those with a split that never wins."""
        return np.flatnonzero((self.counts == 0).any(axis=1)).tolist()

    def most_contested(self, count: int) -> list[int]:
        return np.argsort(self.counts.max(axis=1), kind="stable")[:count].tolist()


def count_wins(probe: Probe, images: Images, indices: Sequence[int]) -> dict[str, WinCounts]:
    def count(_: str, responses: list[np.ndarray]) -> np.ndarray:
        winner = winners(responses)
        return np.stack([(winner == it).sum(axis=(0, 2, 3)) for it in range(len(responses))], 1)

    counts: dict[str, np.ndarray] = {}
    for name, won in probe.map_splits(count, probe.batches(images, indices, "Splits")):
        counts[name] = counts.get(name, 0) + won
    return {name: WinCounts(table) for name, table in counts.items()}


def winner_maps(
    probe: Probe, images: Images, indices: Sequence[int], channels: dict[str, list[int]]
) -> dict[str, np.ndarray]:
    """For each layer: its chosen channels x images x height x width."""

    def chosen(name: str, responses: list[np.ndarray]) -> np.ndarray:
        return winners([response[:, channels.get(name, [])] for response in responses])

    found = defaultdict(list)
    for name, maps in probe.map_splits(chosen, probe.batches(images, indices, "Drawing")):
        found[name].append(maps)
    return {name: np.concatenate(found[name]).swapaxes(0, 1) for name in channels}
