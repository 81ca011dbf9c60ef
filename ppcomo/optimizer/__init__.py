"""Optimisers. Each either states its `update` once for both backends, or picks their own ones."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from ppcomo.optimizer.learning_rate import SCHEDULES, Schedule
from ppcomo.utils.errors import UserError
from ppcomo.utils.registry import Component, Components, Named
from ppcomo.utils.settings import Amount, Settings, key_error


@dataclass
class Parameter:
    name: str
    weight: Any
    """The framework's tensor. Its gradient is `weight.grad`."""
    decay: float
    splits: int = 1
    groups: int = 1
    """Paddle's COMO has the filters of all its splits in one weight, group by group."""
    state: dict[str, Any] = field(default_factory=dict)
    """For `update` to keep tensors and numbers in. They are saved with each checkpoint."""


class Regularizer(Settings):
    name: Literal["L2"] = "L2"
    coeff: Amount


class Optimizer(Component):
    lr: Annotated[Schedule, Named(SCHEDULES)]
    regularizer: Regularizer | None = None
    weight_decay: Amount | None = None
    no_weight_decay_name: str = ""
    one_dim_param_no_weight_decay: bool = False
    clip_norm: Amount | None = Field(default=None, gt=0)
    clip_global_norm: Amount | None = Field(default=None, gt=0)
    multi_precision: bool = True
    """PaddleClas's float32 copy of half-precision weights. Ours are float32 either way."""

    @model_validator(mode="after")
    def _one_decay(self) -> "Optimizer":
        if self.regularizer and self.weight_decay is not None:
            raise key_error("weight_decay", "and `regularizer` say the same; set one to null")
        return self

    def update(self, parameter: Parameter, lr: float, xp: Any) -> Any:
        """What to subtract from the weight, decay included. `xp` is `paddle` or `torch`."""
        raise NotImplementedError

    def updates(self, parameter: Parameter) -> bool:
        """Whether `update` steps this parameter. The framework's optimiser steps the others."""
        return type(self).update is not Optimizer.update

    def for_paddle(self, paddle: Any, parameters: list[Parameter]) -> Any:
        """A `paddle.optimizer.Optimizer`. Its learning rate is set before each step."""
        raise UserError(f"the optimiser {self.name} has neither `update` nor `for_paddle`")

    def for_torch(self, torch: Any, parameters: list[Parameter], fused: bool) -> Any:
        """A `torch.optim.Optimizer`, likewise. `fused` is true on a GPU."""
        raise UserError(f"the optimiser {self.name} has neither `update` nor `for_torch`")

    def exempts(self, name: str) -> bool:
        """Whether `no_weight_decay_name` names this parameter."""
        return any(part in name for part in self.no_weight_decay_name.split())

    def decay_of(self, name: str, dimensions: int) -> float:
        """The weight decay of one parameter."""
        if self.exempts(name) or (self.one_dim_param_no_weight_decay and dimensions == 1):
            return 0.0
        return self.regularizer.coeff if self.regularizer else self.weight_decay or 0.0


OPTIMIZERS = Components("optimiser", __name__, Optimizer, ["update", "for_paddle", "for_torch"])


def l2_decayed(parameters: list[Parameter], paddle: Any) -> list[Any]:
    """The tensors for a Paddle optimiser, which reads the decay off each. One's own wins."""
    for it in parameters:
        if it.decay and it.weight.regularizer is None:
            it.weight.regularizer = paddle.regularizer.L2Decay(it.decay)
    return [it.weight for it in parameters]


def decay_groups(parameters: list[Parameter]) -> list[dict[str, Any]]:
    """The parameter groups for a PyTorch optimiser."""
    by_decay = defaultdict(list)
    for it in parameters:
        by_decay[it.decay].append(it.weight)
    return [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
