"""Timing contenders side by side. Machines drift, so they take turns and only ratios count."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from time import perf_counter


@dataclass(frozen=True)
class Request:
    """What the user asked to time. A suite uses its own default for whatever is empty."""

    models: Sequence[str] = ()
    sizes: Sequence[int] = ()
    batches: Sequence[int] = ()
    precisions: Sequence[str] = ()
    peers: Sequence[str] = ()
    overrides: Sequence[str] = ()
    rounds: int = 3
    seconds: float = 1.0
    """The least length of one contender's turn."""

    def cases(self) -> Iterator[tuple[str, int, int]]:
        """Model, image size and batch size."""
        return product(self.models or ["ResNet18_COMO"], self.sizes or [32], self.batches or [128])


@dataclass(frozen=True)
class Measured:
    median: float
    spread: float
    """Half the range of the rounds, as a share of the median."""
    rounds: int

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        return f"{self.median:,.{digits}f}" + f" ±{self.spread:.0%}" * (self.rounds > 1)


def rate(work: Callable[[], object], items: int, seconds: float) -> float:
    """Items a second, where one call of `work` handles `items`, over at least `seconds`."""
    calls, start = 0, perf_counter()
    while not calls or perf_counter() - start < seconds:
        work()
        calls += 1
    return calls * items / (perf_counter() - start)


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Measured]:
    """Call each contender's turn, which returns its figure, once a round. Warm them up first."""
    figures: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            figures[name].append(turn())
    return {
        name: Measured(mid := statistics.median(seen), (max(seen) - min(seen)) / 2 / mid, rounds)
        for name, seen in figures.items()
    }
