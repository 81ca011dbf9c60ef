"""Stochastic gradient descent, without and with momentum."""

from typing import Any

from ppcomo.optimizer import OPTIMIZERS, Optimizer, Parameter, decay_groups, l2_decayed
from ppcomo.utils.settings import Fraction


@OPTIMIZERS.register
class SGD(Optimizer):
    def for_paddle(self, paddle: Any, parameters: list[Parameter]) -> Any:
        return paddle.optimizer.SGD(0.0, l2_decayed(parameters, paddle))

    def for_torch(self, torch: Any, parameters: list[Parameter], fused: bool) -> Any:
        return torch.optim.SGD(decay_groups(parameters), fused=fused)


@OPTIMIZERS.register
class Momentum(Optimizer):
    momentum: Fraction = 0.9
    use_nesterov: bool = False

    def for_paddle(self, paddle: Any, parameters: list[Parameter]) -> Any:
        tensors = l2_decayed(parameters, paddle)
        return paddle.optimizer.Momentum(0.0, self.momentum, tensors, self.use_nesterov)

    def for_torch(self, torch: Any, parameters: list[Parameter], fused: bool) -> Any:
        groups, nesterov = decay_groups(parameters), self.use_nesterov and self.momentum > 0
        return torch.optim.SGD(groups, momentum=self.momentum, nesterov=nesterov, fused=fused)
