"""Paddle's optimisers behind one face, with their state under our parameter names."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ppcomo import onednn
from ppcomo.config.schema import Amp
from ppcomo.optimizer import Optimizer, Parameter
from ppcomo.optimizer.sgd import Momentum
from ppcomo.weights.layout import Arrays


class StockOptimizer:
    def __init__(self, settings: Optimizer, amp: Amp, parameters: list[Parameter]) -> None:
        # Paddle keys its state by generated names, which depend on what else the process built.
        self._names = {it.weight.name: it.name for it in parameters}
        self._optimizer: Any = settings.for_paddle(paddle, parameters) if parameters else None
        self._scaler = paddle.amp.GradScaler(
            enable=amp.precision(training=True) == "float16",
            init_loss_scaling=amp.scale_loss,
            use_dynamic_loss_scaling=amp.use_dynamic_loss_scaling,
        )

    def scaled(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def unscale(self) -> None:
        self._scaler.unscale_(self._optimizer)

    def step(self, lr: float) -> None:
        if self._optimizer:
            self._optimizer.set_lr(lr)
            self._scaler.step(self._optimizer)
            self._scaler.update()

    def state(self) -> Arrays:
        state = {}
        if self._scaler.is_enable():
            state["loss_scale"] = np.asarray(self._scaler.state_dict()["scale"])
        for key, tensor in self._optimizer.state_dict().items() if self._optimizer else ():
            generated = key
            while generated and generated not in self._names:
                generated = generated.rpartition("_")[0]
            if generated:
                state[f"{key[len(generated) + 1 :]}/{self._names[generated]}"] = tensor.numpy()
        return state

    def set_state(self, state: Arrays) -> None:
        if (scale := state.pop("loss_scale", None)) is not None:
            self._scaler.set_init_loss_scaling(scale.item())
        generated = {name: key for key, name in self._names.items()}
        slots = {}
        for key, array in state.items():
            slot, _, name = key.partition("/")
            slots[f"{generated[name]}_{slot}"] = paddle.to_tensor(array)
        if self._optimizer:
            self._optimizer.set_state_dict(slots)


class TunedMomentum:
    """Its state has the keys of the stock one's, so a run moves between a CPU and a GPU."""

    def __init__(self, settings: Any, parameters: list[Parameter]) -> None:
        self._keys = [f"velocity_0/{it.name}" for it in parameters]
        weights, decays = [it.weight for it in parameters], [it.decay for it in parameters]
        nesterov = settings.use_nesterov
        self._optimizer = onednn.MomentumSGD(weights, settings.momentum, nesterov, decays)

    @staticmethod
    def can_replace(settings: Optimizer, parameters: list[Parameter]) -> bool:
        """Only a stock optimiser reads the regularizer in a parameter's `ParamAttr`."""
        is_plain = all(it.weight.regularizer is None for it in parameters)
        return is_plain and type(settings).for_paddle is Momentum.for_paddle

    def scaled(self, loss: Tensor) -> Tensor:
        return loss

    def unscale(self) -> None:
        """There is no float16 on a CPU."""

    def step(self, lr: float) -> None:
        self._optimizer.step(lr)

    def state(self) -> Arrays:
        return {k: v.copy() for k, v in zip(self._keys, self._optimizer.velocities, strict=True)}

    def set_state(self, state: Arrays) -> None:
        for key, velocity in zip(self._keys, self._optimizer.velocities, strict=True):
            velocity[...] = state.get(key, 0)
