"""Adam and AdamW."""

from typing import Any

from ppcomo.optimizer import OPTIMIZERS, Optimizer, Parameter, decay_groups, l2_decayed
from ppcomo.utils.settings import Amount, Fraction


@OPTIMIZERS.register
class Adam(Optimizer):
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Amount = 1e-8

    def for_paddle(self, paddle: Any, parameters: list[Parameter]) -> Any:
        tensors = l2_decayed(parameters, paddle)
        return paddle.optimizer.Adam(0.0, self.beta1, self.beta2, self.epsilon, tensors)

    def for_torch(self, torch: Any, parameters: list[Parameter], fused: bool) -> Any:
        groups, betas = decay_groups(parameters), (self.beta1, self.beta2)
        return torch.optim.Adam(groups, betas=betas, eps=self.epsilon, fused=fused)


@OPTIMIZERS.register
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, apart from the gradient."""

    def for_paddle(self, paddle: Any, parameters: list[Parameter]) -> Any:
        decays = {it.weight.name: it.decay for it in parameters}
        return paddle.optimizer.AdamW(
            *(0.0, self.beta1, self.beta2, self.epsilon, [it.weight for it in parameters]),
            weight_decay=max(decays.values()),
            apply_decay_param_fun=lambda name: decays[name] > 0,
        )

    def for_torch(self, torch: Any, parameters: list[Parameter], fused: bool) -> Any:
        groups, betas = decay_groups(parameters), (self.beta1, self.beta2)
        return torch.optim.AdamW(groups, betas=betas, eps=self.epsilon, fused=fused)
