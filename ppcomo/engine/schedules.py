"""Learning rate schedules, as functions of the time in epochs."""

import bisect
import math

from pydantic import model_validator

from ppcomo.components import Component, Components
from ppcomo.settings import Amount, key_error

SCHEDULES = Components("schedule", __name__)


class Schedule(Component):
    """A linear warm-up, then `after_warmup`. As in PaddleClas, that one's clock starts at zero."""

    warmup_epoch: Amount = 0
    warmup_start_lr: Amount = 0
    by_epoch: bool = False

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
class Cosine(Schedule):
    learning_rate: Amount
    eta_min: Amount = 0

    def after_warmup(self, time: float, duration: float) -> float:
        share = (1 + math.cos(math.pi * time / duration)) / 2
        return self.eta_min + (self.learning_rate - self.eta_min) * share


@SCHEDULES.register
class MultiStepDecay(Schedule):
    learning_rate: Amount
    milestones: list[Amount]
    gamma: Amount = 0.1

    def after_warmup(self, time: float, duration: float) -> float:
        return self.learning_rate * self.gamma ** sum(time >= epoch for epoch in self.milestones)


@SCHEDULES.register
class Piecewise(Schedule):
    decay_epochs: list[Amount]
    values: list[Amount]

    @model_validator(mode="after")
    def _one_value_a_piece(self) -> "Piecewise":
        if len(self.values) != len(self.decay_epochs) + 1:
            raise key_error("values", "should have one more item than decay_epochs")
        if self.decay_epochs != sorted(self.decay_epochs):
            raise key_error("decay_epochs", "should be in rising order")
        return self

    def after_warmup(self, time: float, duration: float) -> float:
        return self.values[bisect.bisect_right(self.decay_epochs, time)]
