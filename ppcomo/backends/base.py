"""What the loop asks of a framework, and the logic that doesn't depend on which."""

import copy
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any

import numpy as np

from ppcomo.config import Config
from ppcomo.errors import UserError
from ppcomo.frameworks import framework
from ppcomo.weights.layout import Arrays

_UNAVERAGED = "unaveraged/"


class Backend(ABC):
    """Images are float32 NCHW arrays; a weight or a state is a numpy array under a stable name."""

    model: Any

    def __init__(self, config: Config, *, has_gpu: bool) -> None:
        self.config = config
        self._framework = framework(config.Global.backend)
        self._average: Any = None
        if config.Global.device == "gpu" and not has_gpu:
            raise UserError(
                f"Global.device is gpu, but {config.Global.backend} finds no GPU here. "
                "To run on the CPU, add -o Global.device=cpu."
            )
        self.on_gpu = has_gpu and config.Global.device != "cpu"
        if not self.on_gpu and config.AMP.precision(training=True) == "float16":
            raise UserError("AMP.dtype float16 needs a GPU; on a CPU use bfloat16")

    @property
    def scored_model(self) -> Any:
        """The model that is evaluated and saved: the moving average, under EMA."""
        return self.model if self._average is None else self._average

    def start_training(self) -> None:
        """Call once the starting weights are in the model."""
        if self.config.EMA:
            self._average = copy.deepcopy(self.model)
        self._create_optimizer()

    def step(self, images: np.ndarray, targets: np.ndarray, lr: float, seed: int) -> Any:
        """One update, on `update_freq` batches. Returns their logits, for `to_numpy` to fetch."""
        self._seed(seed)
        count = len(images)
        pieces = max(1, min(self.config.Global.update_freq, count // 2))
        bounds = [count * piece // pieces for piece in range(pieces + 1)]
        shares = targets / count
        logits = [self._backpropagate(images[a:b], shares[a:b]) for a, b in pairwise(bounds)]
        self._update(lr)
        if self.config.EMA:
            self._blend(self.config.EMA.decay)
        return logits

    def to_numpy(self, logits: Any) -> np.ndarray:
        return np.concatenate([self._fetch(piece) for piece in logits])

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """Copies of the scored weights, and of all else that training needs to carry on."""
        state = self._optimizer_state()
        if self._average is not None:
            weights = self._framework.get_weights(self.model)
            state |= {_UNAVERAGED + key: array for key, array in weights.items()}
        return self._framework.get_weights(self.scored_model), state

    def restore(self, weights: Arrays, state: Arrays) -> None:
        self._framework.set_weights(self.scored_model, weights)
        if self._average is not None:
            self._framework.set_weights(self.model, {k: state[_UNAVERAGED + k] for k in weights})
        self._set_optimizer_state({k: v for k, v in state.items() if not k.startswith(_UNAVERAGED)})

    def _check_logits(self, shape: Any, images: int) -> None:
        if list(shape) != (wanted := [images, self.config.Arch.class_num]):
            name = self.config.Arch.name
            raise UserError(f"{name} should return logits of shape {wanted}, not {list(shape)}")

    @abstractmethod
    def describe(self) -> str:
        """The framework, the device and the kernels in use, for the log."""

    @abstractmethod
    def predict(self, images: np.ndarray) -> np.ndarray:
        """The scored model's logits."""

    @abstractmethod
    def _seed(self, seed: int) -> None: ...

    @abstractmethod
    def _create_optimizer(self) -> None: ...

    @abstractmethod
    def _backpropagate(self, images: np.ndarray, targets: np.ndarray) -> Any:
        """Add the gradient of -sum(targets * log_softmax(logits)), and return the logits."""

    @abstractmethod
    def _update(self, lr: float) -> None:
        """Apply the gradients, and clear them."""

    @abstractmethod
    def _blend(self, decay: float) -> None:
        """Move the averaged model towards the trained one."""

    @abstractmethod
    def _fetch(self, tensor: Any) -> np.ndarray: ...

    @abstractmethod
    def _optimizer_state(self) -> Arrays: ...

    @abstractmethod
    def _set_optimizer_state(self, state: Arrays) -> None: ...
