"""Training and prediction in Paddle: on the tuned CPU kernels where they run, else stock."""

import os
from contextlib import nullcontext
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients
from paddle.nn import functional as F

from ppcomo import onednn
from ppcomo.backends.base import Backend
from ppcomo.backends.paddle_optimizers import StockOptimizer, TunedMomentum
from ppcomo.config import Config
from ppcomo.engine.optimizers import Momentum
from ppcomo.errors import UserError
from ppcomo.models import build_model
from ppcomo.process import thread_count
from ppcomo.weights.layout import Arrays


class PaddleBackend(Backend):
    library = paddle
    batch_norms = nn.layer.norm._BatchNormBase, nn.BatchNorm
    momentum_name = "_momentum"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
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
        self.model = build_model(**config.model_options())

    def _choose_kernels(self) -> str | None:
        """Why stock Paddle has to run, if it does."""
        if self.on_gpu:
            return "the tuned ones are for CPUs"
        wanted = self.config.Global.tuned_kernels
        reason = onednn.unavailable_reason() if wanted else "Global.tuned_kernels is off"
        if self.config.AMP.use_amp and (reason or not onednn.supports_bf16()):
            raise UserError(
                "AMP on a CPU needs the tuned kernels and a processor with bfloat16 "
                f"({reason or 'this one lacks it'}); set -o AMP.use_amp=false"
            )
        return reason

    def describe(self) -> str:
        kernels = f"stock kernels ({self._why_stock})"
        if not self._why_stock:
            kernels = f"tuned kernels ({onednn.describe()})"
        return f"Paddle {paddle.__version__} on the {paddle.get_device()}: {kernels}"

    @classmethod
    def connect(cls, device: str) -> Any:
        if not cls._uses_gpu(device):
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        paddle.distributed.init_parallel_env()
        return paddle.distributed

    @staticmethod
    def has_gpu() -> bool:
        return paddle.device.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0

    def _layers(self, model: nn.Layer) -> dict[str, Any]:
        return dict(model.named_sublayers())

    def _doubled(self, parameter: Tensor) -> Tensor:
        twice = np.tile(parameter.numpy(), 2)
        start = nn.initializer.Assign(twice)
        return paddle.create_parameter(twice.shape, "float32", default_initializer=start)

    def _momentum(self, share: float) -> float:
        return 1 - share

    def _freeze(self) -> dict[str, Tensor]:
        for layer in self._frozen:
            for parameter in layer.parameters():
                parameter.stop_gradient = True
        return {name: p for name, p in self.model.named_parameters() if not p.stop_gradient}

    def _predict(self, images: np.ndarray) -> np.ndarray:
        with paddle.no_grad():
            return self._forward(self.scored_model, images, training=False).numpy()

    def _forward(self, model: nn.Layer, images: np.ndarray, *, training: bool) -> Tensor:
        precision = self.config.AMP.precision(training=training)
        if not self._why_stock:
            if training not in self._tuned:
                self._tuned[training] = onednn.TunedNetwork(model, precision)
            logits = self._tuned[training](images)
        elif precision == "float32":
            logits = model(self._upload_images(images))
        else:
            with paddle.amp.auto_cast(dtype=precision, use_promote=self.config.AMP.use_promote):
                logits = model(self._upload_images(images)).astype("float32")
        self._check_logits(logits.shape, len(images))
        return logits

    def _upload(self, array: np.ndarray) -> Tensor:
        return paddle.to_tensor(array)

    def _upload_images(self, images: np.ndarray) -> Tensor:
        return self._upload(images.transpose(0, 2, 3, 1)).transpose([0, 3, 1, 2])

    def _seed(self, seed: int) -> None:
        paddle.seed(seed)

    def _prepare_training(self, optimised: dict[str, Tensor]) -> None:
        settings, amp = self.config.Optimizer, self.config.AMP
        assert settings is not None
        self._trained = self.model
        self._tuned.clear()
        if self._team.size > 1 and self._why_stock:
            self._trained = paddle.DataParallel(self.model)
        self._scaler = paddle.amp.GradScaler(
            enable=amp.precision(training=True) == "float16",
            init_loss_scaling=amp.scale_loss,
            use_dynamic_loss_scaling=amp.use_dynamic_loss_scaling,
        )
        self._optimizer: TunedMomentum | StockOptimizer
        if isinstance(settings, Momentum) and not self._why_stock:
            self._optimizer = TunedMomentum(settings, optimised)
        else:
            self._optimizer = StockOptimizer(settings, optimised, self._scaler)

    def _backpropagate(self, images: np.ndarray, targets: np.ndarray, *, last: bool) -> Tensor:
        wrapped = self._trained is not self.model
        with self._trained.no_sync() if wrapped and not last else nullcontext():
            logits = self._forward(self._trained, images, training=True)
            loss = -(self._upload(targets) * F.log_softmax(logits.reshape(targets.shape))).sum()
            self._scaler.scale(loss).backward()
        if last and self._team.size > 1 and not wrapped:
            # DataParallel can't see into a PyLayer, and its documentation prescribes this instead.
            fused_allreduce_gradients(list(self._parameters.values()), None)
        return logits.detach()

    def _update(self, lr: float) -> None:
        self._optimizer.step(lr)
        for parameter in self._parameters.values():
            parameter.clear_gradient(False)  # Zeroing would cost a pass now, and a sum later.
        self._tuned.pop(False, None)  # Evaluation's folded weights are out of date.

    def _blend(self, decay: float) -> None:
        averages, currents = (m.state_dict().values() for m in (self.scored_model, self.model))
        with paddle.no_grad():
            for average, current in zip(averages, currents, strict=True):
                if paddle.is_floating_point(average):
                    average.scale_(decay).add_(current.scale(1 - decay))

    def _fetch(self, tensor: Any) -> np.ndarray:
        return tensor.numpy()

    def _optimizer_state(self) -> Arrays:
        state = self._optimizer.state()
        if self._scaler.is_enable():
            state["loss_scale"] = np.asarray(self._scaler.state_dict()["scale"])
        return state

    def _set_optimizer_state(self, state: Arrays) -> None:
        if (scale := state.pop("loss_scale", None)) is not None:
            self._scaler.set_init_loss_scaling(scale.item())
        self._optimizer.set_state(state)
