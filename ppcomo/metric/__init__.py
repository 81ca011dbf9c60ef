"""Loss and top-k accuracy, summed over images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator

from ppcomo.utils.registry import Component, Components, Listed
from ppcomo.utils.settings import Count

_METRICS = Components("metric", __name__)


@_METRICS.register
class TopkAcc(Component):
    topk: Annotated[
        tuple[Count, ...], BeforeValidator(lambda k: (k,) if isinstance(k, int) else k)
    ] = (1, 5)


Metrics = list[Annotated[TopkAcc, Listed(_METRICS)]]


@dataclass
class RunningMetrics:
    hits: dict[int, int]
    """For each k, the images whose class was among the k best."""
    loss_sum: float = 0.0
    images: int = 0

    @classmethod
    def of(cls, metrics: Iterable[TopkAcc]) -> "RunningMetrics":
        """Empty, for top-1, top-5 and whatever else the metrics ask for."""
        return cls(dict.fromkeys(sorted({1, 5}.union(*(metric.topk for metric in metrics))), 0))

    def emptied(self) -> "RunningMetrics":
        return RunningMetrics(dict.fromkeys(self.hits, 0))

    def add(self, logits: np.ndarray, labels: np.ndarray, loss_sum: float) -> None:
        self.loss_sum += loss_sum
        self.images += len(labels)
        # Of equal scores the lower class wins, as with argmax; a tie is no free hit.
        own = np.take_along_axis(logits, labels[:, None], axis=1)
        earlier = np.arange(logits.shape[1]) < labels[:, None]
        ranks = np.where(earlier, logits >= own, logits > own).sum(axis=1)
        for k in self.hits:
            self.hits[k] += int((ranks < k).sum())

    def __add__(self, other: "RunningMetrics") -> "RunningMetrics":
        hits = {k: count + other.hits[k] for k, count in self.hits.items()}
        return RunningMetrics(hits, self.loss_sum + other.loss_sum, self.images + other.images)

    @property
    def loss(self) -> float:
        return self.loss_sum / max(self.images, 1)

    @property
    def top1(self) -> float:
        return self.accuracies()["top1"]

    def accuracies(self) -> dict[str, float]:
        return {f"top{k}": hits / max(self.images, 1) for k, hits in self.hits.items()}

    def prefixed(self, prefix: str) -> dict[str, float]:
        """As metrics.jsonl has them."""
        return {prefix + name: it for name, it in {"loss": self.loss, **self.accuracies()}.items()}

    def scores(self) -> dict[str, float]:
        return {**self.accuracies(), "loss": self.loss, "images": self.images}


def format_metrics(values: Mapping[str, float]) -> str:
    """As PaddleClas's log has them."""
    return ", ".join(f"{name}: {value:.5f}" for name, value in values.items())
