"""Training and prediction in PyTorch."""

import atexit
import gc
import importlib
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ppcomo.backends.base import Backend
from ppcomo.config.schema import Amp
from ppcomo.loss import Operations
from ppcomo.models import build_model
from ppcomo.optimizer import Optimizer, Parameter
from ppcomo.process import thread_count
from ppcomo.utils.distributed import Messages
from ppcomo.utils.errors import UserError
from ppcomo.weights.layout import Arrays, to_array

log = logging.getLogger(__name__)


class TorchBackend(Backend):
    """On a GPU a step never waits for the device: uploads overlap it, and logits stay there."""

    library = torch
    operations = Operations(torch, lambda logits: logits.log_softmax(-1))
    batch_norms = (torch.nn.modules.batchnorm._BatchNorm,)
    momentum_name = "momentum"

    def _build_model(self) -> torch.nn.Module:
        torch.set_num_threads(thread_count())
        self._device = torch.device("cuda" if self.on_gpu else "cpu")
        self._compiled = False
        if self.on_gpu:
            torch.backends.cudnn.benchmark = True
            self._uploads = torch.cuda.Stream()
        torch.manual_seed(self.config.Global.seed)
        model = build_model(**self.config.model_options())
        return model.to(self._device, memory_format=torch.channels_last)

    def _why_unsupported(self, precision: str) -> str | None:
        if self.on_gpu and precision == "bfloat16":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            return None if native else f"the {torch.cuda.get_device_name()} lacks it"
        return None

    def describe(self) -> str:
        place = (
            torch.cuda.get_device_name() if self.on_gpu else f"{torch.get_num_threads()} threads"
        )
        mode = "compiled" if self._compiled else "eager"
        return f"PyTorch {torch.__version__} on the {self._device.type}: {place}, {mode}"

    @classmethod
    def connect(cls, device: str) -> Messages:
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

    def _doubled(self, parameter: Tensor) -> Tensor:
        return torch.nn.Parameter(torch.cat([parameter.detach()] * 2))

    def _momentum(self, share: float) -> float:
        return share

    def _freeze(self, layer: torch.nn.Module) -> None:
        layer.requires_grad_(False)

    def _trainable(self, layer: torch.nn.Module) -> dict[str, Tensor]:
        return {name: p for name, p in layer.named_parameters() if p.requires_grad}

    def _predict(self, images: np.ndarray) -> np.ndarray:
        # Not `inference_mode`: a tensor that the network cached in it could not be trained through.
        with torch.no_grad(), self._autocast(training=False):
            return to_array(self.scored_model(self._images_to_tensor(images)))

    def _autocast(self, *, training: bool) -> torch.autocast:
        precision = self.config.AMP.precision(training=training)
        dtype = torch.float16 if precision == "float16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, enabled=precision != "float32")

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
        if not self.on_gpu:
            return tensor
        with torch.cuda.stream(self._uploads):
            tensor = tensor.pin_memory().to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._uploads)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _seed(self, seed: int) -> None:
        if self.on_gpu:
            torch.cuda.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)

    def _prepare_training(self, parameters: list[Parameter]) -> None:
        config = self.config
        self._optimizer: TorchOptimizer = TorchOptimizer(
            self._settings, config.AMP, parameters, self._device, fused=self.on_gpu
        )
        self._compiled = should_compile(config.Global.to_static, self._device)
        # CUDA graphs reuse their gradients' memory, so they can't sum over batches or processes.
        one_batch = config.Global.update_freq == self._group.world_size == 1
        self._graphed = self._compiled and self.on_gpu and one_batch
        self._full_batch_loss: Any = self._batch_loss
        if self._compiled:
            mode = "reduce-overhead" if self._graphed else "default"
            self._full_batch_loss = torch.compile(self._batch_loss, mode=mode, dynamic=False)
        self._trained: Any = _Step(self.model, self._forward)
        if self._group.world_size > 1:
            # Outside the compiled code: tracing the wrapper would break the step into many graphs.
            self._trained = DistributedDataParallel(self._trained)

    def _forward(self, images: Tensor, *labels: Tensor) -> tuple[Tensor, Tensor]:
        # An epoch's one short batch isn't worth a second compilation.
        is_full = len(images) == self.config.split("Train").sampler.batch_size
        return (self._full_batch_loss if is_full else self._batch_loss)(images, *labels)

    def _batch_loss(self, images: Tensor, *labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images).float()
        self._check_logits(logits.shape, len(images))
        return self._weighted_loss(logits, *labels), logits.detach()

    def _backpropagate(self, images: np.ndarray, labels: list[Tensor], *, last: bool) -> Tensor:
        if self._graphed:
            torch.compiler.cudagraph_mark_step_begin()
        with nullcontext() if last or self._group.world_size == 1 else self._trained.no_sync():
            with self._autocast(training=True):
                loss, logits = self._trained(self._images_to_tensor(images), *labels)
            kept = logits.clone()  # The graph's next replay overwrites its outputs.
            self._optimizer.scaler.scale(loss).backward()
        return kept

    def _clear_gradients(self) -> None:
        self.model.zero_grad()

    def _lerp(self, pairs: list[tuple[Tensor, Tensor]], decay: float) -> None:
        averages, currents = zip(*(it for it in pairs if it[0].is_floating_point()), strict=True)
        with torch.no_grad():
            torch._foreach_lerp_(averages, currents, 1 - decay)

    def _to_array(self, tensor: Tensor) -> np.ndarray:
        return to_array(tensor)


class _Step(torch.nn.Module):
    """A function of `model`, as the module that DistributedDataParallel needs."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, forward


def _disconnect() -> None:
    """End the group's threads, which abort the process if they outlive the interpreter."""
    gc.collect()  # A wrapped model holds the group too.
    torch.distributed.destroy_process_group()


def should_compile(to_static: bool | None, device: torch.device) -> bool:
    """As `Global.to_static` says; by default, on a GPU where that works."""
    if not (device.type == "cuda" if to_static is None else to_static):
        return False
    if (reason := _why_compiling_fails(device)) is None:
        return True
    if to_static:
        raise UserError(
            f"Global.to_static is true, but torch.compile doesn't work here ({reason}). "
            "To train without it, add -o Global.to_static=false."
        )
    log.warning("Training eagerly, since torch.compile doesn't work here (%s)", reason)
    return False


def _why_compiling_fails(device: torch.device) -> str | None:
    """One small kernel shows whatever is missing: Triton, a C compiler, a recent card or Python."""
    try:
        # A cached graph would prove nothing about this machine.
        trial = torch.compile(lambda x: x * x + 1, options={"fx_graph_cache": False})
        trial(torch.ones(8, device=device))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return " ".join([f"{type(cause).__name__}:", *str(cause).strip().splitlines()[:1]])
    return None


class TorchOptimizer:
    """PyTorch's optimiser with its loss scaling, and its state under our parameter names."""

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
