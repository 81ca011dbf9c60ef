"""Learning rate schedules, as functions of the time in epochs."""

import bisect
import logging
import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from ppcomo.utils.registry import Component, Components
from ppcomo.utils.settings import INHERITED, Amount, key_error

log = logging.getLogger(__name__)
SCHEDULES = Components("schedule", __name__)


class Schedule(Component):
    """A linear warm-up, then `after_warmup`. As in PaddleClas, that one's clock starts at zero."""

    warmup_epoch: Amount = 0
    warmup_start_lr: Amount = 0
    by_epoch: bool = False
    last_epoch: Literal[-1] = -1
    verbose: Literal[False] = False

    def after_warmup(self, time: float, duration: float) -> float:
        raise NotImplementedError

    def rate(self, step: int, steps_per_epoch: int, epochs: int) -> float:
        """The rate of the step that follows `step` finished ones."""
        if self.by_epoch:
            step, steps_per_epoch = step // steps_per_epoch, 1
        warmup = round(min(self.warmup_epoch, epochs) * steps_per_epoch)
        duration = epochs - warmup / steps_per_epoch
        if step >= warmup:
            return self.after_warmup((step - warmup) / steps_per_epoch, duration)
        peak = self.after_warmup(0, 1)
        return self.warmup_start_lr + (peak - self.warmup_start_lr) * step / warmup


@SCHEDULES.register
class ConstLR(Schedule):
    learning_rate: Amount

    def after_warmup(self, time: float, duration: float) -> float:
        return self.learning_rate


@SCHEDULES.register
class Cosine(Schedule):
    learning_rate: Amount
    eta_min: Amount = 0

    def after_warmup(self, time: float, duration: float) -> float:
        share = (1 + math.cos(math.pi * time / duration)) / 2
        return self.eta_min + (self.learning_rate - self.eta_min) * share


@SCHEDULES.register
class Linear(Schedule):
    learning_rate: Amount
    end_lr: Amount = 0
    power: Amount = 1
    cycle: Literal[False] = False

    def after_warmup(self, time: float, duration: float) -> float:
        share = (1 - time / duration) ** self.power
        return self.end_lr + (self.learning_rate - self.end_lr) * share


@SCHEDULES.register
class MultiStepDecay(Schedule):
    learning_rate: Amount
    milestones: list[Amount]
    gamma: Amount = 0.1

    def after_warmup(self, time: float, duration: float) -> float:
        return self.learning_rate * self.gamma ** sum(time >= epoch for epoch in self.milestones)


@SCHEDULES.register
class Piecewise(Schedule):
    """`values` in turn, or, as in PaddleClas, a `learning_rate` cut to a tenth every 30 epochs."""

    decay_epochs: list[Amount] = Field(default_factory=list)
    values: list[Amount] = Field(default_factory=list)
    learning_rate: Amount | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_form(cls, given: Any) -> Any:
        """PaddleClas's configs give both, and it goes by `learning_rate`."""
        if not isinstance(given, Mapping) or not given.get("values"):
            return given
        rate, values = given.get("learning_rate"), given["values"]
        if not rate or "learning_rate" in given.get(INHERITED, ()):
            return {**given, "learning_rate": None}
        if not _restates_the_rule(rate, given.get("decay_epochs"), values):
            log.warning(
                "As in PaddleClas, Piecewise's learning_rate overrides decay_epochs and values: "
                "the rate starts at %s and drops to a tenth every 30 epochs. To use those two, "
                "add -o Optimizer.lr.learning_rate=None.",
                rate,
            )
        return {**given, "decay_epochs": None, "values": None}

    @model_validator(mode="after")
    def _one_value_a_piece(self) -> "Piecewise":
        pieces = 0 if self.learning_rate else 1
        if len(self.values) != len(self.decay_epochs) + pieces:
            raise key_error("values", "should have one more item than decay_epochs")
        if self.decay_epochs != sorted(self.decay_epochs):
            raise key_error("decay_epochs", "should be in rising order")
        return self

    def after_warmup(self, time: float, duration: float) -> float:
        if self.learning_rate:
            return self.learning_rate * 0.1 ** (time // 30)
        return self.values[bisect.bisect_right(self.decay_epochs, time)]


def _restates_the_rule(rate: Any, decay_epochs: Any, values: Any) -> bool:
    try:
        return decay_epochs == [30 * piece for piece in range(1, len(values))] and all(
            math.isclose(value, rate * 0.1**piece) for piece, value in enumerate(values)
        )
    except TypeError:
        return False
