"""Training and prediction in Paddle: on the tuned CPU kernels where they run, else stock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from ppcomo import onednn
from ppcomo.backends.base import Backend
from ppcomo.config.schema import Amp
from ppcomo.loss import Operations
from ppcomo.models import build_model
from ppcomo.optimizer import Optimizer, Parameter
from ppcomo.optimizer.sgd import Momentum
from ppcomo.process import thread_count
from ppcomo.utils.distributed import Messages
from ppcomo.utils.errors import UserError
from ppcomo.weights.layout import Arrays

_CAPABILITIES = {"float16": 7, "bfloat16": 8}
"""On an older GPU, `auto_cast` turns itself off."""


class LogSoftmax(paddle.autograd.PyLayer):
    """Over the last axis. On a CPU, Paddle's own is quadratic in the number of classes."""

    @staticmethod
    def forward(context: Any, logits: Tensor) -> Tensor:
        # The floor is that of Paddle's kernel. It keeps slow subnormal numbers out of the gradient.
        shifted = (logits - logits.max(-1, keepdim=True)).clip(min=-64)
        result = shifted - shifted.exp().sum(-1, keepdim=True).log()
        context.softmax = result.exp()
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient - context.softmax * gradient.sum(-1, keepdim=True)


class PaddleBackend(Backend):
    library = paddle
    operations = Operations(paddle, LogSoftmax.apply)
    batch_norms = nn.layer.norm._BatchNormBase, nn.BatchNorm
    momentum_name = "_momentum"

    def _build_model(self) -> nn.Layer:
        config = self.config
        if config.Global.to_static:
            raise UserError("Global.to_static is for the torch backend; Paddle trains eagerly here")
        self._why_stock = self._choose_kernels()
        paddle.set_device("gpu" if self.on_gpu else "cpu")
        if self.on_gpu:
            paddle.set_flags({"FLAGS_cudnn_exhaustive_search": True})
        paddle.base.core.set_num_threads(thread_count())
        if not self._why_stock:
            onednn.set_threads(thread_count())
        self._tuned: dict[bool, onednn.TunedNetwork] = {}
        paddle.seed(config.Global.seed)
        return build_model(**config.model_options())

    def _choose_kernels(self) -> str | None:
        """Why stock Paddle has to run, if it does."""
        if self.on_gpu:
            return "the tuned ones are for CPUs"
        wanted = self.config.Global.tuned_kernels
        return onednn.unavailable_reason() if wanted else "Global.tuned_kernels is off"

    def _why_unsupported(self, precision: str) -> str | None:
        if self.on_gpu:
            if paddle.device.cuda.get_device_capability()[0] < _CAPABILITIES[precision]:
                return f"the {paddle.device.cuda.get_device_name()} lacks it"
            return None
        if self._why_stock:
            return f"on a CPU it needs the tuned kernels ({self._why_stock})"
        return None if onednn.supports_bf16() else "this processor lacks it"

    def describe(self) -> str:
        kernels = f"stock kernels ({self._why_stock})"
        if not self._why_stock:
            kernels = f"tuned kernels ({onednn.describe()})"
        return f"Paddle {paddle.__version__} on the {paddle.get_device()}: {kernels}"

    @classmethod
    def connect(cls, device: str) -> Messages:
        if not cls._uses_gpu(device):
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        paddle.distributed.init_parallel_env()
        return _HostMessages()

    @staticmethod
    @contextmanager
    def on_cpu() -> Iterator[None]:
        device = paddle.get_device()
        paddle.set_device("cpu")
        try:
            yield
        finally:
            paddle.set_device(device)

    @staticmethod
    def has_gpu() -> bool:
        return paddle.device.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0

    def _doubled(self, parameter: Tensor) -> Tensor:
        twice = np.tile(parameter.numpy(), 2)
        attributes = paddle.ParamAttr(
            initializer=nn.initializer.Assign(twice),
            learning_rate=parameter.optimize_attr["learning_rate"],
            regularizer=parameter.regularizer,
        )
        return paddle.create_parameter(twice.shape, "float32", attr=attributes)

    def _momentum(self, share: float) -> float:
        return 1 - share

    def _freeze(self, layer: nn.Layer) -> None:
        for parameter in layer.parameters():
            parameter.stop_gradient = True

    def _trainable(self, layer: nn.Layer) -> dict[str, Tensor]:
        return {name: p for name, p in layer.named_parameters() if not p.stop_gradient}

    def _predict(self, images: np.ndarray) -> np.ndarray:
        with paddle.no_grad():
            return self._forward(self.scored_model, images, training=False).numpy()

    def _forward(self, model: nn.Layer, images: np.ndarray, *, training: bool) -> Tensor:
        precision = self.config.AMP.precision(training=training)
        if not self._why_stock:
            if training not in self._tuned:
                self._tuned[training] = onednn.TunedNetwork(model, precision)
            return self._tuned[training](images)
        if precision == "float32":
            return model(self._images_to_tensor(images))
        with paddle.amp.auto_cast(dtype=precision):
            return model(self._images_to_tensor(images)).astype("float32")

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        if not self.on_gpu:
            return paddle.to_tensor(array)
        # Only a copy from pinned memory returns without waiting for the device.
        return paddle.to_tensor(array, place=paddle.CUDAPinnedPlace()).cuda(blocking=False)

    def _seed(self, seed: int) -> None:
        paddle.seed(seed)

    def _prepare_training(self, parameters: list[Parameter]) -> None:
        self._trained = self.model
        self._tuned.clear()
        if self._group.world_size > 1 and self._why_stock:
            self._trained = paddle.DataParallel(self.model)
        self._optimizer: StockOptimizer | TunedMomentum
        if not self._why_stock and TunedMomentum.can_replace(self._settings, parameters):
            self._optimizer = TunedMomentum(self._settings, parameters)
        else:
            self._optimizer = StockOptimizer(self._settings, self.config.AMP, parameters)

    def _backpropagate(self, images: np.ndarray, labels: list[Tensor], *, last: bool) -> Tensor:
        wrapped = self._trained is not self.model
        with self._trained.no_sync() if wrapped and not last else nullcontext():
            logits = self._forward(self._trained, images, training=True)
            self._check_logits(logits.shape, len(images))
            self._optimizer.scaled(self._weighted_loss(logits, *labels)).backward()
        if last and self._group.world_size > 1 and not wrapped:
            # DataParallel can't see into a PyLayer, and its documentation prescribes this instead.
            fused_allreduce_gradients([it.weight for it in self._parameters], None)
        return logits.detach()

    def _clear_gradients(self) -> None:
        for it in self._parameters:
            it.weight.clear_gradient(False)  # Zeroing would cost a pass now, and a sum later.
        self._tuned.pop(False, None)  # Evaluation's folded weights are out of date.

    def _lerp(self, pairs: list[tuple[Tensor, Tensor]], decay: float) -> None:
        with paddle.no_grad():
            for average, current in pairs:
                if paddle.is_floating_point(average):
                    average.scale_(decay).add_(current.scale(1 - decay))

    def _to_array(self, tensor: Any) -> np.ndarray:
        return tensor.numpy()


class _HostMessages:
    """Paddle sends an object as a tensor on the current device, and waits for it there."""

    def __init__(self) -> None:
        self._group = paddle.distributed.new_group(backend="gloo")

    def all_gather_object(self, gathered: list[Any], own: Any) -> None:
        gathered.clear()  # Paddle appends to the list.
        with PaddleBackend.on_cpu():
            paddle.distributed.all_gather_object(gathered, own, self._group)

    def broadcast_object_list(self, objects: list[Any], source: int) -> None:
        with PaddleBackend.on_cpu():
            paddle.distributed.broadcast_object_list(objects, source, self._group)


class StockOptimizer:
    """Paddle's optimiser with its loss scaling, and its state under our parameter names."""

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
