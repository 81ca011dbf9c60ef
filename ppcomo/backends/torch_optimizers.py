"""PyTorch's optimisers with their loss scaling, and their state under our parameter names."""

from typing import Any

import numpy as np
import torch

from ppcomo.config.schema import Amp
from ppcomo.optimizer import Optimizer, Parameter
from ppcomo.weights.layout import Arrays, to_array


class TorchOptimizer:
    def __init__(
        self,
        settings: Optimizer,
        amp: Amp,
        parameters: list[Parameter],
        device: torch.device,
        *,
        fused: bool,
    ) -> None:
        self._parameters = {it.name: it.weight for it in parameters}
        self._optimizer: Any = settings.for_torch(torch, parameters, fused) if parameters else None
        if isinstance(self._optimizer, torch.optim.SGD) and self._optimizer.defaults["momentum"]:
            # Fused SGD leaves its own buffers uninitialised if the first step overflows.
            for parameter in self._parameters.values():
                self._optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        scaled = amp.precision(training=True) == "float16"
        self.scaler = torch.amp.GradScaler(device.type, amp.scale_loss, enabled=scaled)
        self._fixed_scale = None if amp.use_dynamic_loss_scaling else amp.scale_loss

    def unscale(self) -> None:
        self.scaler.unscale_(self._optimizer)

    def step(self, lr: float) -> None:
        if not self._optimizer:
            return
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
