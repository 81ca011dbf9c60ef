"""What the loop asks of a framework, and the order of its work, which is the same in both."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from ppcomo.backends import ema, mirror_head, muon
from ppcomo.backends.precise_bn import average_statistics
from ppcomo.config import Config
from ppcomo.models.frameworks import framework
from ppcomo.utils.distributed import SINGLE_PROCESS, Messages, ProcessGroup
from ppcomo.utils.errors import RunError, UserError, suggest
from ppcomo.weights.layout import Arrays

log = logging.getLogger(__name__)


class Backend(ABC):
    """Images are float32 NCHW arrays; a weight or a state is a numpy array under a stable name."""

    library: ModuleType
    batch_norms: tuple[type, ...]
    momentum_name: str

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
        if precision != "float32" and (reason := self._why_not(precision)):
            other = "-o AMP.dtype=float16 or " * (self.on_gpu and not self._why_not("float16"))
            raise UserError(f"AMP can't use {precision}: {reason}. Set {other}-o AMP.use_amp=false")

    @property
    def scored_model(self) -> Any:
        """The model that is evaluated and saved: the moving average, under EMA."""
        return self._average.model if self._average else self.model

    def start_training(self, group: ProcessGroup = SINGLE_PROCESS) -> None:
        """Call once the starting weights are in the model."""
        config, self._group = self.config, group
        assert config.Optimizer is not None
        self._check_precision(training=True)
        if config.AMP.use_promote:
            raise UserError("AMP.use_promote acts only at level O2, which we lack; set it to false")
        layers = self._layers(self.model)
        for name in config.Global.freeze:
            if name not in layers:
                parts = [part for part in layers if part.count(".") <= name.count(".")]
                raise UserError(f"Global.freeze: there is no layer {name}. {suggest(name, parts)}")
            self._freeze(layers[name])
        if config.Global.mirror_head:
            self._add_mirror_head()
        if config.EMA:
            frozen = config.Global.freeze
            self._average = ema.MovingAverage(config.EMA, self.model, frozen, self._blend)
        parameters = self._parameters = self._trainable(self.model)
        if not parameters:
            raise UserError("Global.freeze leaves nothing to train")
        self._muon = muon.muon_for(config, self.model, parameters, self.library)
        taken = self._muon.velocities if self._muon else ()
        self._prepare_training({name: it for name, it in parameters.items() if name not in taken})
        self.model.eval()

    def _add_mirror_head(self) -> None:
        probe = np.random.default_rng(0).random((2, *self.config.Global.image_shape), np.float32)
        candidates = [
            layer
            for layer in reversed(self._layers(self.model).values())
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
        layers = self._layers(model)
        for name in self.config.Global.freeze:
            layers[name].eval()

    def step(
        self,
        images: np.ndarray,
        targets: np.ndarray,
        lr: float,
        seed: int,
        mirrored: np.ndarray | None = None,
    ) -> list[Any]:
        """One update that lowers -sum(targets * log_softmax(logits)), in `update_freq` pieces.

        `mirrored` marks the images for the mirror head. Returns the logits, for `to_numpy`.
        """
        count = len(images)
        if mirrored is None:
            mirrored = np.zeros(count, bool)
        if self.mirror_head:
            targets = mirror_head.targets_by_half(targets, mirrored)
        elif mirrored.any():
            raise ValueError("images are mirrored, but there is no mirror head to train on them")
        if not self.model.training:
            self._training_mode(self.model)
        self._seed(seed)
        pieces, outputs = max(1, min(self.config.Global.update_freq, count // 2)), []
        for start, end in pairwise(count * piece // pieces for piece in range(pieces + 1)):
            logits = self._backpropagate(images[start:end], targets[start:end], last=end == count)
            outputs.append(self._own_half(logits, mirrored[start:end]))
        if self._muon:
            self._muon.step(lr)
        self._update(lr)
        if self._average:
            self._average.update()
        return outputs

    def _own_half(self, logits: Any, mirrored: np.ndarray) -> Any:
        if not self.mirror_head:
            return logits
        classes = self.config.Arch.class_num
        second = self._upload(mirrored[:, None].astype(np.float32)) > 0
        return self.library.where(second, logits[:, classes:], logits[:, :classes])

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
        layers = self._layers(model).values()
        norms = [it for it in layers if it.training and isinstance(it, self.batch_norms)]
        model.eval()
        if norms:
            average_statistics(norms, batches, self._predict, self.momentum_name, self._momentum)

    def broadcast_statistics(self) -> None:
        """Each process has batch norm statistics of its own, and the first one's are saved."""
        if self._group.world_size > 1:
            for tensor in self.scored_model.state_dict().values():
                if tensor.ndim == 1:
                    self.library.distributed.broadcast(tensor, 0)

    def to_numpy(self, tensors: list[Any]) -> np.ndarray:
        """The tensors, joined along the batch, on the host. This waits for the device."""
        return np.concatenate([self._fetch(tensor) for tensor in tensors])

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """Copies of the scored weights, and of all else that training needs to carry on."""
        state = self._optimizer_state()
        if self._muon:
            state |= {muon.PREFIX + k: self._fetch(it) for k, it in self._muon.velocities.items()}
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
        if self._muon:
            self._muon.velocities = {
                k: self._upload(state[muon.PREFIX + k]) for k in self._muon.velocities
            }
        ours = *ema.PREFIXES, muon.PREFIX, mirror_head.PREFIX
        self._set_optimizer_state({k: v for k, v in state.items() if not k.startswith(ours)})

    def _check_logits(self, shape: Any, images: int) -> None:
        outputs = (self.config.Arch.class_num or 0) * (2 if self.mirror_head else 1)
        if list(shape) != (wanted := [images, outputs]):
            name = self.config.Arch.name
            raise UserError(f"{name} should return logits of shape {wanted}, not {list(shape)}")

    @abstractmethod
    def describe(self) -> str:
        """The framework, the device and the kernels in use, for the log."""

    @classmethod
    @abstractmethod
    def connect(cls, device: str) -> Messages:
        """Join the launcher's other processes."""

    @staticmethod
    @abstractmethod
    def on_cpu() -> AbstractContextManager[Any]:
        """While it lasts, new models and tensors are made on the CPU."""

    @staticmethod
    @abstractmethod
    def has_gpu() -> bool: ...

    @abstractmethod
    def _build_model(self) -> Any:
        """Set the device up, and build the config's network on it."""

    @abstractmethod
    def _why_not(self, precision: str) -> str | None:
        """Why the device can't compute in float16 or bfloat16, if it can't."""

    @abstractmethod
    def _layers(self, model: Any) -> dict[str, Any]: ...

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
    def _prepare_training(self, optimised: dict[str, Any]) -> None:
        """`optimised` are the parameters for the framework's own optimiser."""

    @abstractmethod
    def _predict(self, images: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _seed(self, seed: int) -> None: ...

    @abstractmethod
    def _backpropagate(self, images: np.ndarray, targets: np.ndarray, *, last: bool) -> Any:
        """Add to the gradients, and return the logits. `last` averages them over the processes."""

    @abstractmethod
    def _update(self, lr: float) -> None:
        """Take the optimiser's step, and clear every gradient."""

    @abstractmethod
    def _blend(self, pairs: list[tuple[Any, Any]], decay: float) -> None:
        """Move the first tensor of each floating-point pair towards the second."""

    @abstractmethod
    def _upload(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def _fetch(self, tensor: Any) -> np.ndarray: ...

    @abstractmethod
    def _optimizer_state(self) -> Arrays: ...

    @abstractmethod
    def _set_optimizer_state(self, state: Arrays) -> None: ...
