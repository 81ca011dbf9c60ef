"""Training and prediction in PyTorch."""

import atexit
import gc
import importlib
import os
from collections import defaultdict
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ppcomo.backends.base import Backend
from ppcomo.config import Config
from ppcomo.engine import optimizers
from ppcomo.models import build_model
from ppcomo.process import thread_count
from ppcomo.torch_arch.state import to_array
from ppcomo.weights.layout import Arrays


class TorchBackend(Backend):
    """On a GPU a step never waits for the device: uploads overlap it, and logits stay there."""

    library = torch
    batch_norms = (torch.nn.modules.batchnorm._BatchNorm,)
    momentum_name = "momentum"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        torch.set_num_threads(thread_count())
        self._device = torch.device("cuda" if self.on_gpu else "cpu")
        self._compiled = self.on_gpu if config.Global.to_static is None else config.Global.to_static
        if self.on_gpu:
            torch.backends.cudnn.benchmark = True
            self._uploads = torch.cuda.Stream()
        torch.manual_seed(config.Global.seed)
        self.model = build_model(**config.model_options())
        self.model.to(self._device, memory_format=torch.channels_last)

    def describe(self) -> str:
        place = (
            torch.cuda.get_device_name() if self.on_gpu else f"{torch.get_num_threads()} threads"
        )
        mode = "compiled" if self._compiled else "eager"
        return f"PyTorch {torch.__version__} on the {self._device.type}: {place}, {mode}"

    @classmethod
    def connect(cls, device: str) -> Any:
        if on_gpu := cls._uses_gpu(device):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # Imported later, as PyTorch would, its default arguments keep the group alive for good.
        importlib.import_module("torch.distributed.nn")
        # Messages between the processes go over gloo, so they never wait for a GPU.
        torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        atexit.register(_disconnect)
        return torch.distributed

    @staticmethod
    def has_gpu() -> bool:
        return torch.cuda.is_available()

    def _layers(self, model: torch.nn.Module) -> dict[str, Any]:
        return {name: layer for name, layer in model.named_modules() if name}

    def _doubled(self, parameter: Tensor) -> Tensor:
        return torch.nn.Parameter(torch.cat([parameter.detach()] * 2))

    def _momentum(self, share: float) -> float:
        return share

    def _freeze(self) -> dict[str, Tensor]:
        for layer in self._frozen:
            layer.requires_grad_(False)
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def _predict(self, images: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), self._autocast(training=False):
            logits = self.scored_model(self._upload_images(images))
        self._check_logits(logits.shape, len(images))
        return to_array(logits)

    def _autocast(self, *, training: bool) -> torch.autocast:
        precision = self.config.AMP.precision(training=training)
        dtype = torch.float16 if precision == "float16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=precision != "float32")

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
        if not self.on_gpu:
            return tensor
        with torch.cuda.stream(self._uploads):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._uploads)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _upload_images(self, images: np.ndarray) -> Tensor:
        return self._upload(images.transpose(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def _seed(self, seed: int) -> None:
        if self.on_gpu:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _prepare_training(self, optimised: dict[str, Tensor]) -> None:
        settings, amp = self.config.Optimizer, self.config.AMP
        assert settings is not None
        by_decay = defaultdict(list)
        for name, parameter in optimised.items():
            by_decay[settings.decay_of(name, parameter.ndim)].append(parameter)
        groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
        self._optimizer = _optimizer(settings, groups, fused=self.on_gpu)
        self._scaler = torch.amp.GradScaler(
            self._device.type,
            init_scale=amp.scale_loss,
            growth_interval=2000 if amp.use_dynamic_loss_scaling else 2**31 - 1,
            enabled=amp.precision(training=True) == "float16",
        )
        self._trained = self.model
        if self._team.size > 1:
            self._trained = DistributedDataParallel(self.model)
        # CUDA graphs reuse their gradients' memory, so they can't sum over batches or processes.
        one_batch = self.config.Global.update_freq == self._team.size == 1
        self._graphed = self._compiled and self.on_gpu and one_batch
        self._full_batch_forward: Any = self._forward
        if self._compiled:
            mode = "reduce-overhead" if self._graphed else "default"
            self._full_batch_forward = torch.compile(self._forward, mode=mode, dynamic=False)

    def _forward(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._trained(images).float()
        self._check_logits(logits.shape, len(images))
        return -(targets * logits.reshape(targets.shape).log_softmax(dim=-1)).sum(), logits.detach()

    def _backpropagate(self, images: np.ndarray, targets: np.ndarray, *, last: bool) -> Tensor:
        if self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        # An epoch's one short batch isn't worth a second compilation.
        is_full = len(images) == self.config.split("Train").sampler.batch_size
        forward = self._full_batch_forward if is_full else self._forward
        inputs = self._upload_images(images), self._upload(targets)
        with nullcontext() if last or self._team.size == 1 else self._trained.no_sync():
            with self._autocast(training=True):
                loss, logits = forward(*inputs)
            kept = logits.clone()  # The graph's next replay overwrites its outputs.
            self._scaler.scale(loss).backward()
        return kept

    def _update(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.model.zero_grad()

    def _blend(self, decay: float) -> None:
        average, current = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (self.scored_model, self.model)
        )
        torch._foreach_lerp_(average, current, 1 - decay)

    def _fetch(self, tensor: Tensor) -> np.ndarray:
        return to_array(tensor)

    def _optimizer_state(self) -> Arrays:
        state = {
            f"{slot}/{name}": to_array(value)
            for name, parameter in self._parameters.items()
            for slot, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        if self._scaler.is_enabled():
            state["loss_scale"] = np.array(self._scaler.get_scale())
        return state

    def _set_optimizer_state(self, state: Arrays) -> None:
        if "loss_scale" in state:
            scale = {"scale": float(state.pop("loss_scale"))}
            self._scaler.load_state_dict(self._scaler.state_dict() | scale)
        for key, array in state.items():
            slot, _, name = key.partition("/")
            parameter, value = self._parameters[name], torch.tensor(array, device=self._device)
            # Fused optimisers need a slot laid out as its parameter is.
            like = torch.empty_like(parameter).copy_(value) if value.ndim else value
            self._optimizer.state[parameter][slot] = like


def _disconnect() -> None:
    """End the group's threads, which abort the process if they outlive the interpreter."""
    gc.collect()  # A wrapped model holds the group too.
    torch.distributed.destroy_process_group()


def _optimizer(settings: optimizers.Optimizer, groups: list[Any], *, fused: bool) -> Any:
    match settings:
        case optimizers.Adam(beta1=beta1, beta2=beta2, epsilon=epsilon):
            kind = torch.optim.AdamW if isinstance(settings, optimizers.AdamW) else torch.optim.Adam
            return kind(groups, betas=(beta1, beta2), eps=epsilon, fused=fused)
        case optimizers.Momentum(momentum=momentum, use_nesterov=nesterov):
            nesterov = nesterov and momentum > 0
            return torch.optim.SGD(groups, momentum=momentum, nesterov=nesterov, fused=fused)
        case _:
            return torch.optim.SGD(groups, fused=fused)
