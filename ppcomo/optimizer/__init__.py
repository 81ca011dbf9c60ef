"""The settings of the optimisers. Each backend builds its own from them."""

from typing import Annotated, Literal

from pydantic import model_validator

from ppcomo.optimizer.learning_rate import SCHEDULES, Schedule
from ppcomo.utils.components import CheckedComponents, Component, Named
from ppcomo.utils.settings import Amount, Fraction, Settings, key_error

OPTIMIZERS = CheckedComponents(
    "optimiser",
    __name__,
    lambda kind: kind in (SGD, Momentum, Muon, Adam, AdamW),
    "the backends have only SGD, Momentum, Muon, Adam and AdamW, and no subclass of them",
)


class Regularizer(Settings):
    name: Literal["L2"] = "L2"
    coeff: Amount


class Optimizer(Component):
    lr: Annotated[Schedule, Named(SCHEDULES)]
    regularizer: Regularizer | None = None
    weight_decay: Amount | None = None
    no_weight_decay_name: str = ""
    one_dim_param_no_weight_decay: bool = False
    multi_precision: bool = True
    """PaddleClas's float32 copy of half-precision weights. Ours are float32 either way."""

    @model_validator(mode="after")
    def _one_decay(self) -> "Optimizer":
        if self.regularizer and self.weight_decay is not None:
            raise key_error("weight_decay", "and `regularizer` say the same; set one to null")
        return self

    def exempts(self, name: str) -> bool:
        """Whether `no_weight_decay_name` names this parameter."""
        return any(part in name for part in self.no_weight_decay_name.split())

    def decay_of(self, name: str, dimensions: int) -> float:
        """The weight decay of one parameter."""
        if self.exempts(name) or (self.one_dim_param_no_weight_decay and dimensions == 1):
            return 0.0
        return self.regularizer.coeff if self.regularizer else self.weight_decay or 0.0


@OPTIMIZERS.register
class SGD(Optimizer):
    pass


@OPTIMIZERS.register
class Momentum(Optimizer):
    momentum: Fraction = 0.9
    use_nesterov: bool = False


@OPTIMIZERS.register
class Muon(Momentum):
    """Momentum, but the step of each convolution's filters is first made orthogonal."""

    use_nesterov: bool = True
    filter_lr_scale: Amount = 0.2
    filter_weight_decay: Amount = 0.1


@OPTIMIZERS.register
class Adam(Optimizer):
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Amount = 1e-8


@OPTIMIZERS.register
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, apart from the gradient."""
