"""Momentum SGD in one pass over each parameter."""

from collections.abc import Iterable

import numpy as np
import paddle
from paddle import Tensor

from ppcomo.onednn.buffer import Buffer
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import Array, Value
from ppcomo.utils.errors import UserError


class MomentumSGD:
    """The arithmetic of `paddle.optimizer.Momentum` with L2 decay, for float32 on the CPU.

    `velocities` holds an array for each parameter; overwrite or replace them to resume.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        momentum: float,
        nesterov: bool,
        weight_decays: Iterable[float],
    ) -> None:
        self.parameters = list(parameters)
        for it in self.parameters:
            if it.dtype != paddle.float32 or not it.place.is_cpu_place():
                raise UserError(f"MomentumSGD takes float32 on the CPU, which {it.name} is not")
        self.momentum = float(momentum)
        self.nesterov = nesterov
        self.weight_decays = [float(decay) for decay in weight_decays]
        self.velocities = [np.zeros(it.shape, np.float32) for it in self.parameters]

    def step(self, lr: float) -> None:
        """Update each parameter that has a gradient."""
        pairs = zip(self.parameters, self.weight_decays, strict=True)
        for index, (parameter, decay) in enumerate(pairs):
            gradient = parameter.grad
            if parameter.stop_gradient or gradient is None:
                continue
            velocity = self.velocities[index] = np.require(
                self.velocities[index], np.float32, ["C", "W"]
            )
            weights = Buffer.of_tensor(parameter)
            if velocity.size != weights.size:
                raise ValueError(f"velocity {index} is {velocity.shape}, not {weights.shape}")
            buffers = weights, Buffer.of_tensor(gradient), Buffer.of_array(velocity)
            rate = float(lr) * getattr(parameter, "optimize_attr", {}).get("learning_rate", 1)
            _update(*buffers, weights.size, rate, self.momentum, decay, nesterov=self.nesterov)

    def clear_grad(self) -> None:
        """Free the gradients. Zeroing them would cost a pass now, and a sum later."""
        for parameter in self.parameters:
            parameter.clear_gradient(False)


@kernel
def _update(
    k: Program,
    weights: Array,
    gradients: Array,
    velocities: Array,
    size: Value,
    lr: Value,
    momentum: Value,
    decay: Value,
    *,
    nesterov: bool,
) -> None:
    for i in k.share_lanes(size):
        weight = weights[i]
        gradient = gradients[i] + decay * weight
        velocities[i] = velocity = momentum * velocities[i] + gradient
        weights[i] = weight - lr * (gradient + momentum * velocity if nesterov else velocity)
