"""PyTorch's optimisers with their loss scaling, and their state under our parameter names."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppcomo import optimizer as optimizers
from ppcomo.config.schema import Amp
from ppcomo.weights.layout import Arrays, to_array


class TorchOptimizer:
    def __init__(
        self,
        settings: optimizers.Optimizer,
        amp: Amp,
        parameters: dict[str, Tensor],
        device: torch.device,
        *,
        fused: bool,
    ) -> None:
        self._parameters = parameters
        by_decay = defaultdict(list)
        for name, parameter in parameters.items():
            by_decay[settings.decay_of(name, parameter.ndim)].append(parameter)
        groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
        self._optimizer = _stock(settings, groups, fused=fused)
        if self._optimizer.defaults.get("momentum"):
            # Fused SGD leaves its own buffers uninitialised if the first step overflows.
            for parameter in parameters.values():
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        scaled = amp.precision(training=True) == "float16"
        self.scaler = torch.amp.GradScaler(device.type, amp.scale_loss, enabled=scaled)
        self._fixed_scale = None if amp.use_dynamic_loss_scaling else amp.scale_loss

    def step(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self._optimizer)
        self.scaler.update(self._fixed_scale)

    def state(self) -> Arrays:
        state = {
            f"{slot}/{name}": to_array(value)
            for name, parameter in self._parameters.items()
            for slot, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        if self.scaler.is_enabled():
            state["loss_scale"] = np.array(self.scaler.get_scale())
        return state

    def set_state(self, state: Arrays) -> None:
        if "loss_scale" in state:
            scale = {"scale": float(state.pop("loss_scale"))}
            self.scaler.load_state_dict(self.scaler.state_dict() | scale)
        for key, array in state.items():
            slot, _, name = key.partition("/")
            parameter = self._parameters[name]
            value = torch.tensor(array, device=parameter.device)
            # Fused optimisers need a slot laid out as its parameter is.
            like = torch.empty_like(parameter).copy_(value) if value.ndim else value
            self._optimizer.state[parameter][slot] = like


def _stock(settings: optimizers.Optimizer, groups: list[Any], *, fused: bool) -> Any:
    match settings:
        case optimizers.Adam(beta1=beta1, beta2=beta2, epsilon=epsilon):
            kind = torch.optim.AdamW if isinstance(settings, optimizers.AdamW) else torch.optim.Adam
            return kind(groups, betas=(beta1, beta2), eps=epsilon, fused=fused)
        case optimizers.Momentum(momentum=momentum, use_nesterov=nesterov):
            nesterov = nesterov and momentum > 0
            return torch.optim.SGD(groups, momentum=momentum, nesterov=nesterov, fused=fused)
        case optimizers.SGD():
            return torch.optim.SGD(groups, fused=fused)
    raise NotImplementedError(f"the torch backend has no {settings.name}")
