"""A researcher's `--import` file, with one of each replaceable part."""

from functools import reduce

from ppcomo.blueprints.activations import ACTIVATIONS, Activation
from ppcomo.blueprints.combinations import COMBINATIONS, Combination
from ppcomo.loss import LOSSES, Loss
from ppcomo.optimizer import OPTIMIZERS, Optimizer, decay_groups, l2_decayed


@ACTIVATIONS.register
class Leaky(Activation):
    slope: float = 0.1

    def __call__(self, x, xp):
        return xp.nn.functional.leaky_relu(x, self.slope)


@ACTIVATIONS.register
class Smooth(Activation):
    def __call__(self, x, xp):
        return xp.nn.functional.silu(x)


@COMBINATIONS.register
class SoftMaximum(Combination):
    def __call__(self, splits, xp):
        return reduce(xp.logaddexp, splits)


@LOSSES.register
class FocalLoss(Loss):
    gamma: float = 2.0

    def __call__(self, logits, targets, xp):
        log_p = xp.log_softmax(logits)
        return -(targets * (1 - xp.exp(log_p)) ** self.gamma * log_p).sum(-1)


@OPTIMIZERS.register
class LiteralAdamW(Optimizer):
    def update(self, parameter, lr, xp):
        state, gradient = parameter.state, parameter.weight.grad
        steps = state["steps"] = state.get("steps", 0) + 1
        state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * gradient
        state["square"] = 0.999 * state.get("square", 0) + 0.001 * gradient * gradient
        mean, square = state["mean"] / (1 - 0.9**steps), state["square"] / (1 - 0.999**steps)
        return lr * (mean / (xp.sqrt(square) + 1e-2) + parameter.decay * parameter.weight)


@OPTIMIZERS.register
class Delayed(Optimizer):
    """Keeps the framework's own gradient, which is cleared after the step."""

    def update(self, parameter, lr, xp):
        earlier = parameter.state.get("gradient", 0 * parameter.weight)
        parameter.state["gradient"] = parameter.weight.grad
        return lr * earlier


@OPTIMIZERS.register
class Adagrad(Optimizer):
    def for_paddle(self, paddle, parameters):
        return paddle.optimizer.Adagrad(0.0, 1e-2, l2_decayed(parameters, paddle))

    def for_torch(self, torch, parameters, fused):
        return torch.optim.Adagrad(decay_groups(parameters), eps=1e-2)
