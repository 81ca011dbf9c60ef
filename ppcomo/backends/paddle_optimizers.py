"""Paddle's optimisers behind one face, with their state under our parameter names."""

from typing import Any

import paddle
from paddle import Tensor

from ppcomo import onednn
from ppcomo import optimizer as optimizers
from ppcomo.weights.layout import Arrays

Parameters = dict[str, Tensor]


class StockOptimizer:
    def __init__(self, settings: optimizers.Optimizer, parameters: Parameters, scaler: Any) -> None:
        self._scaler = scaler
        # Paddle keys its state by generated names, which depend on what else the process built.
        self._names = {parameter.name: name for name, parameter in parameters.items()}
        decays = {p.name: settings.decay_of(name, p.ndim) for name, p in parameters.items()}
        self._optimizer = _stock(settings, list(parameters.values()), decays)

    def step(self, lr: float) -> None:
        self._optimizer.set_lr(lr)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def state(self) -> Arrays:
        state = {}
        for key, tensor in self._optimizer.state_dict().items():
            generated = key
            while generated and generated not in self._names:
                generated = generated.rpartition("_")[0]
            if generated:
                state[f"{key[len(generated) + 1 :]}/{self._names[generated]}"] = tensor.numpy()
        return state

    def set_state(self, state: Arrays) -> None:
        generated = {name: key for key, name in self._names.items()}
        slots = {}
        for key, array in state.items():
            slot, _, name = key.partition("/")
            slots[f"{generated[name]}_{slot}"] = paddle.to_tensor(array)
        self._optimizer.set_state_dict(slots)


class TunedMomentum:
    """Its state has the keys of the stock one's, so a run moves between a CPU and a GPU."""

    def __init__(self, settings: optimizers.Momentum, parameters: Parameters) -> None:
        self._keys = [f"velocity_0/{name}" for name in parameters]
        decays = [settings.decay_of(name, p.ndim) for name, p in parameters.items()]
        self._optimizer = onednn.MomentumSGD(
            parameters.values(), settings.momentum, settings.use_nesterov, decays
        )

    def step(self, lr: float) -> None:
        self._optimizer.step(lr)

    def state(self) -> Arrays:
        return {k: v.copy() for k, v in zip(self._keys, self._optimizer.velocities, strict=True)}

    def set_state(self, state: Arrays) -> None:
        for key, velocity in zip(self._keys, self._optimizer.velocities, strict=True):
            velocity[...] = state.get(key, 0)


def has_own_settings(parameter: Tensor) -> bool:
    """Whether its `ParamAttr` sets a rate or a regularizer, which only a stock optimiser reads."""
    return parameter.optimize_attr["learning_rate"] != 1 or parameter.regularizer is not None


def _stock(settings: optimizers.Optimizer, tensors: list[Tensor], decays: dict[str, float]) -> Any:
    if isinstance(settings, optimizers.AdamW):
        return paddle.optimizer.AdamW(
            0.0,
            *(settings.beta1, settings.beta2, settings.epsilon, tensors),
            weight_decay=max(decays.values()),
            apply_decay_param_fun=lambda name: decays[name] > 0,
        )
    for tensor in tensors:
        if decays[tensor.name] and tensor.regularizer is None:  # As in Paddle, its own wins.
            tensor.regularizer = paddle.regularizer.L2Decay(decays[tensor.name])
    match settings:
        case optimizers.Adam(beta1=beta1, beta2=beta2, epsilon=epsilon):
            return paddle.optimizer.Adam(0.0, beta1, beta2, epsilon, tensors)
        case optimizers.Momentum(momentum=momentum, use_nesterov=nesterov):
            return paddle.optimizer.Momentum(0.0, momentum, tensors, nesterov)
        case optimizers.SGD():
            return paddle.optimizer.SGD(0.0, tensors)
    raise NotImplementedError(f"the paddle backend has no {settings.name}")
