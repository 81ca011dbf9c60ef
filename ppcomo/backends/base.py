"""What the loop asks of a framework, and the order of its work, which is the same in both."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from ppcomo.backends import ema, mirror_head
from ppcomo.config import Config
from ppcomo.loss import Loss, Operations
from ppcomo.models.frameworks import framework
from ppcomo.optimizer import Parameter
from ppcomo.optimizer.clipping import clip_gradients
from ppcomo.utils.distributed import SINGLE_PROCESS, Messages, ProcessGroup
from ppcomo.utils.errors import RunError, UserError, suggest
from ppcomo.utils.hooks import named_layers
from ppcomo.weights.layout import Arrays

log = logging.getLogger(__name__)


class FrameworkOptimizer(Protocol):
    """A framework's own optimiser with its loss scaling. Its state goes by our parameter names."""

    def unscale(self) -> None: ...
    def step(self, lr: float) -> None: ...
    def state(self) -> Arrays: ...
    def set_state(self, state: Arrays) -> None: ...


class Backend(ABC):
    """Images are float32 NCHW arrays; a weight or a state is a numpy array under a stable name."""

    library: ModuleType
    operations: Operations
    batch_norms: tuple[type, ...]
    momentum_name: str
    _optimizer: FrameworkOptimizer

    def __init__(self, config: Config) -> None:
        self.config = config
        self.on_gpu = self._uses_gpu(config.Global.device)
        self._framework = framework(config.Global.backend)
        self._average: ema.MovingAverage | None = None
        self.mirror_head: mirror_head.MirrorHead | None = None
        self.model = self._build_model()
        self._check_precision(training=False)

    @classmethod
    def _uses_gpu(cls, device: str) -> bool:
        if device == "gpu" and not cls.has_gpu():
            raise UserError(
                "Global.device is gpu, but the backend finds no GPU here. "
                "To run on the CPU, add -o Global.device=cpu."
            )
        return device != "cpu" and cls.has_gpu()

    def _check_precision(self, *, training: bool) -> None:
        """Where a type is missing, the frameworks emulate it or use float32, and carry on."""
        precision = self.config.AMP.precision(training=training)
        if precision == "float16" and not self.on_gpu:
            raise UserError("AMP.dtype float16 needs a GPU; on a CPU use bfloat16")
        if precision != "float32" and (reason := self._why_unsupported(precision)):
            other = "-o AMP.dtype=float16 or " * (
                self.on_gpu and not self._why_unsupported("float16")
            )
            raise UserError(f"AMP can't use {precision}: {reason}. Set {other}-o AMP.use_amp=false")

    @property
    def scored_model(self) -> Any:
        """The model that is evaluated and saved: the moving average, under EMA."""
        return self._average.model if self._average else self.model

    def start_training(
        self, group: ProcessGroup = SINGLE_PROCESS, loss: Loss | None = None
    ) -> None:
        """Call once the starting weights are in the model."""
        config, self._group = self.config, group
        self._loss, self._settings = loss or config.Loss.Train[0], config.optimizer()
        self._check_precision(training=True)
        if config.AMP.use_promote:
            raise UserError("AMP.use_promote acts only at level O2, which we lack; set it to false")
        layers = named_layers(self.model)
        for name in config.Global.freeze:
            if name not in layers:
                parts = [part for part in layers if part.count(".") <= name.count(".")]
                raise UserError(f"Global.freeze: there is no layer {name}. {suggest(name, parts)}")
            self._freeze(layers[name])
        if config.Global.mirror_head:
            self._add_mirror_head()
        if config.EMA:
            frozen = config.Global.freeze
            self._average = ema.MovingAverage(config.EMA, self.model, frozen, self._lerp)
        self._parameters = self._list_parameters()
        self._updated = {it.name: it for it in self._parameters if self._settings.updates(it)}
        if self._updated and config.AMP.precision(training=True) == "float16":
            name = self._settings.name
            raise UserError(f"{name} can't follow float16's loss scaling; use bfloat16, or no AMP")
        self._prepare_training([it for it in self._parameters if it.name not in self._updated])
        self.model.eval()

    def _list_parameters(self) -> list[Parameter]:
        layouts, parameters = self._framework.como_layers(self.model), []
        for name, weight in self._trainable(self.model).items():
            layout = layouts.get(name.removesuffix(".conv.weight"), (1, 1))
            decay = self._settings.decay_of(name, weight.ndim)
            parameters.append(Parameter(name, weight, decay, *layout))
        if not parameters:
            raise UserError("Global.freeze leaves nothing to train")
        return parameters

    def _add_mirror_head(self) -> None:
        probe = np.random.default_rng(0).random((2, *self.config.Global.image_shape), np.float32)
        candidates = [
            layer
            for layer in reversed(named_layers(self.model).values())
            if isinstance(layer, self.library.nn.Linear)
            and list(self._trainable(layer)) == ["weight"] + ["bias"] * (layer.bias is not None)
            and self.config.Arch.class_num in layer.weight.shape
        ]
        self.mirror_head = mirror_head.add_mirror_head(
            self.model, candidates, self._doubled, lambda: self._predict(probe)
        )
        if not self.mirror_head:
            log.info("Images are not mirrored: the network's end is not a linear layer that trains")

    def _training_mode(self, model: Any) -> None:
        model.train()
        layers = named_layers(model)
        for name in self.config.Global.freeze:
            layers[name].eval()

    def step(
        self,
        images: np.ndarray,
        targets: np.ndarray,
        lr: float,
        seed: int,
        mirrored: np.ndarray | None = None,
        scale: float = 1.0,
    ) -> list[Any]:
        """One update that lowers `scale` times the images' summed loss, in `update_freq` pieces.

        `mirrored` marks the images for the mirror head. Returns the logits, for `to_numpy`.
        """
        count = len(images)
        if mirrored is None:
            mirrored = np.zeros(count, bool)
        if mirrored.any() and not self.mirror_head:
            raise ValueError("images are mirrored, but there is no mirror head to train on them")
        if not self.model.training:
            self._training_mode(self.model)
        self._seed(seed)
        pieces, outputs = max(1, min(self.config.Global.update_freq, count // 2)), []
        for start, end in pairwise(count * piece // pieces for piece in range(pieces + 1)):
            piece = slice(start, end)
            labels = self._loss_inputs(targets[piece], mirrored[piece], scale)
            logits = self._backpropagate(images[piece], labels, last=end == count)
            outputs.append(self._logits_of_own_head(logits, mirrored[piece]))
        with self.library.no_grad():
            if self._settings.clip_norm or self._settings.clip_global_norm:
                self._optimizer.unscale()
                clip_gradients(self._settings, self._parameters, self.library)
            for parameter in self._updated.values():
                self._update(parameter, lr)
        self._optimizer.step(lr)
        self._clear_gradients()
        if self._average:
            self._average.update()
        return outputs

    def _loss_inputs(self, targets: np.ndarray, mirrored: np.ndarray, scale: float) -> list[Any]:
        """The targets and the weight of each row of logits. An image has a row for each head."""
        heads = 2 if self.mirror_head else 1
        weights = (scale * np.eye(heads, dtype=np.float32))[mirrored.astype(int)].reshape(-1, 1)
        return [self._to_tensor(targets.repeat(heads, axis=0)), self._to_tensor(weights)]

    def _weighted_loss(self, logits: Any, targets: Any, weights: Any) -> Any:
        terms = self._loss.terms(logits.reshape(targets.shape), targets, self.operations)
        return (terms.reshape([len(targets), -1]) * weights).sum()

    def _logits_of_own_head(self, logits: Any, mirrored: np.ndarray) -> Any:
        if not self.mirror_head:
            return logits
        classes = self.config.Arch.class_num
        second = self._to_tensor(mirrored[:, None].astype(np.float32)) > 0
        return self.library.where(second, logits[:, classes:], logits[:, :classes])

    def _update(self, parameter: Parameter, lr: float) -> None:
        if (weight := parameter.weight).grad is None:
            return
        lr *= getattr(weight, "optimize_attr", {}).get("learning_rate", 1)  # Paddle's ParamAttr.
        step = self._settings.update(parameter, lr, self.library)
        is_tensor, name = self.library.is_tensor, self._settings.name
        if not is_tensor(step):
            raise UserError(f"{name}.update should return the tensor to subtract from the weight")
        borrowed = {weight.data_ptr(), weight.grad.data_ptr()}  # Both are about to change.
        for slot, it in parameter.state.items():
            if not isinstance(slot, str) or not (is_tensor(it) or type(it) in (int, float, bool)):
                raise UserError(
                    f"{name} keeps a {type(it).__name__} as parameter.state[{slot!r}], which can't "
                    "be saved. Keep tensors and numbers, each under a name of its own."
                )
            if is_tensor(it) and it.data_ptr() in borrowed:
                parameter.state[slot] = it.clone()
        weight.subtract_(step)

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The scored model's logits."""
        if self.scored_model.training:
            self.scored_model.eval()
        logits = self._predict(images)
        self._check_logits(logits.shape, len(images))
        return logits[:, : self.config.Arch.class_num]

    def refresh_statistics(self, batches: Iterable[np.ndarray]) -> None:
        """Precise batch norm: the scored model's statistics become the means over `batches`."""
        model = self.scored_model
        self._training_mode(model)  # It shows which layers are frozen, by us or by the network.
        layers = named_layers(model).values()
        norms: list[Any] = [it for it in layers if it.training and isinstance(it, self.batch_norms)]
        model.eval()
        momenta, seen = [getattr(norm, self.momentum_name) for norm in norms], 0
        try:
            for images in filter(len, batches) if norms else ():
                seen += len(images)  # A batch counts by its images.
                for norm in norms:
                    norm.training = True
                    setattr(norm, self.momentum_name, self._momentum(len(images) / seen))
                self._predict(images)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.training = False
                setattr(norm, self.momentum_name, momentum)

    def broadcast_statistics(self) -> None:
        """Each process has batch norm statistics of its own, and the first one's are saved."""
        if self._group.world_size > 1:
            for tensor in self.scored_model.state_dict().values():
                if tensor.ndim == 1:
                    self.library.distributed.broadcast(tensor, 0)

    def to_numpy(self, tensors: list[Any]) -> np.ndarray:
        """The tensors, joined along the batch, on the host. This waits for the device."""
        return np.concatenate([self._to_array(tensor) for tensor in tensors])

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """Copies of the scored weights, and of all else that training needs to carry on."""
        state = self._optimizer.state()
        for name, parameter in self._updated.items():
            for slot, it in parameter.state.items():
                is_tensor = self.library.is_tensor(it)
                state[f"{slot}/{name}"] = self._to_array(it) if is_tensor else np.array(it)
        if self._average:
            state |= self._average.state()
        weights = self._framework.get_weights(self.scored_model)
        if self.mirror_head:
            weights, second_half = self.mirror_head.split(weights)
            state |= second_half
        return weights, state

    def restore(self, weights: Arrays, state: Arrays) -> None:
        if bool(self.mirror_head) != any(key.startswith(mirror_head.PREFIX) for key in state):
            raise RunError("the checkpoint and the network differ in having a mirror head")
        if self.mirror_head:
            weights = self.mirror_head.join(weights, state)
        self._framework.set_weights(self.scored_model, weights)
        if self._average:
            self._average.set_state(state)
        others = *ema.PREFIXES, mirror_head.PREFIX
        state = {key: array for key, array in state.items() if not key.startswith(others)}
        for key in list(state):
            slot, _, name = key.rpartition("/")
            if name in self._updated:
                it = state.pop(key)
                is_number = it.ndim == 0 and it.dtype != np.float32
                self._updated[name].state[slot] = it.item() if is_number else self._to_tensor(it)
        self._optimizer.set_state(state)

    def _check_logits(self, shape: Any, images: int) -> None:
        outputs = (self.config.Arch.class_num or 0) * (2 if self.mirror_head else 1)
        if list(shape) != (wanted := [images, outputs]):
            name = self.config.Arch.name
            raise UserError(f"{name} should return logits of shape {wanted}, not {list(shape)}")

    def _images_to_tensor(self, images: np.ndarray) -> Any:
        """As the NHWC memory that a batch is a view of, so that the host copies nothing."""
        return self.library.moveaxis(self._to_tensor(images.transpose(0, 2, 3, 1)), 3, 1)

    @staticmethod
    def on_cpu() -> AbstractContextManager[Any]:
        """While it lasts, new models and tensors are made on the CPU, as PyTorch's always are."""
        return nullcontext()

    @abstractmethod
    def describe(self) -> str:
        """The framework, the device and the kernels in use, for the log."""

    @classmethod
    @abstractmethod
    def connect(cls, device: str) -> Messages:
        """Join the launcher's other processes."""

    @staticmethod
    @abstractmethod
    def has_gpu() -> bool: ...

    @abstractmethod
    def _build_model(self) -> Any:
        """Set the device up, and build the config's network on it."""

    @abstractmethod
    def _why_unsupported(self, precision: str) -> str | None:
        """Why the device can't compute in float16 or bfloat16, if it can't."""

    @abstractmethod
    def _doubled(self, parameter: Any) -> Any:
        """A linear layer's weight or bias, with each of its outputs twice."""

    @abstractmethod
    def _momentum(self, share: float) -> float:
        """The momentum at which a batch has this share of batch norm's statistics."""

    @abstractmethod
    def _freeze(self, layer: Any) -> None:
        """Keep gradients from its parameters."""

    @abstractmethod
    def _trainable(self, layer: Any) -> dict[str, Any]:
        """Its parameters that get gradients."""

    @abstractmethod
    def _prepare_training(self, parameters: list[Parameter]) -> None:
        """Set `_optimizer` to the framework's own, for these parameters. There may be none."""

    @abstractmethod
    def _predict(self, images: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _seed(self, seed: int) -> None: ...

    @abstractmethod
    def _backpropagate(self, images: np.ndarray, labels: list[Any], *, last: bool) -> Any:
        """Add to the gradients, and return the logits. `last` averages them over the processes."""

    @abstractmethod
    def _clear_gradients(self) -> None: ...

    @abstractmethod
    def _lerp(self, pairs: list[tuple[Any, Any]], decay: float) -> None:
        """Move the first tensor of each floating-point pair towards the second."""

    @abstractmethod
    def _to_tensor(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def _to_array(self, tensor: Any) -> np.ndarray: ...
