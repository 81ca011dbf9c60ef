"""What the loop asks of a framework, and the logic that doesn't depend on which."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from ppcomo.backends.mirror_head import MirrorHead, own_half, targets_by_half
from ppcomo.backends.muon import FilterMuon, Filters
from ppcomo.config import Config
from ppcomo.engine.optimizers import Muon
from ppcomo.errors import UserError, suggest
from ppcomo.frameworks import framework
from ppcomo.team import ALONE, Team
from ppcomo.weights.layout import Arrays

log = logging.getLogger(__name__)
_UNAVERAGED = "unaveraged/"
_AVERAGED_STEPS = "averaged_steps"
_MUON = "muon/"


class Backend(ABC):
    """Images are float32 NCHW arrays; a weight or a state is a numpy array under a stable name."""

    model: Any
    library: ModuleType
    batch_norms: tuple[type, ...]
    momentum_name: str

    def __init__(self, config: Config) -> None:
        self.config = config
        self.on_gpu = self._uses_gpu(config.Global.device)
        self._framework = framework(config.Global.backend)
        self._average: Any = None
        self._averaged_steps = 0
        self.mirror_head: MirrorHead | None = None
        if not self.on_gpu and config.AMP.precision(training=True) == "float16":
            raise UserError("AMP.dtype float16 needs a GPU; on a CPU use bfloat16")

    @classmethod
    def _uses_gpu(cls, device: str) -> bool:
        if device == "gpu" and not cls.has_gpu():
            raise UserError(
                "Global.device is gpu, but the backend finds no GPU here. "
                "To run on the CPU, add -o Global.device=cpu."
            )
        return device != "cpu" and cls.has_gpu()

    @property
    def scored_model(self) -> Any:
        """The model that is evaluated and saved: the moving average, under EMA."""
        return self.model if self._average is None else self._average

    def start_training(self, team: Team = ALONE) -> None:
        """Call once the starting weights are in the model."""
        self._team = team
        layers = self._layers(self.model)
        for name in self.config.Global.freeze:
            if name not in layers:
                parts = [part for part in layers if part.count(".") <= name.count(".")]
                raise UserError(f"Global.freeze: there is no layer {name}. {suggest(name, parts)}")
        self._frozen = [layers[name] for name in self.config.Global.freeze]
        if self.config.Global.mirror_head:
            self._add_mirror_head()
        if self.config.EMA:
            self._average = copy.deepcopy(self.model)
        parameters = self._freeze()
        if not parameters:
            raise UserError("Global.freeze leaves nothing to train")
        self._parameters = parameters
        self._muon = self._muon_for(parameters)
        taken = self._muon.velocities if self._muon else ()
        self._prepare_training({name: it for name, it in parameters.items() if name not in taken})
        self.model.eval()

    def _trainable_layers(self, model: Any, kinds: Any) -> dict[str, Any]:
        frozen = tuple(f"{name}." for name in self.config.Global.freeze)
        return {
            name: layer
            for name, layer in self._layers(model).items()
            if isinstance(layer, kinds) and not f"{name}.".startswith(frozen)
        }

    def _add_mirror_head(self) -> None:
        """Double the linear layer that gives the logits. It is told by what that does to them."""
        probe = np.random.default_rng(0).random((2, *self.config.Global.image_shape), np.float32)
        wanted = np.tile(self.predict(probe), 2)
        for name, layer in [*self._trainable_layers(self.model, self.library.nn.Linear).items()][
            -1:
        ]:
            own = {key: it for key in ("weight", "bias") if (it := getattr(layer, key)) is not None}
            self.mirror_head = MirrorHead([f"{name}.{key}" for key in own])
            for key, parameter in own.items():
                setattr(layer, key, self._doubled(parameter))
            with suppress(Exception):  # The user's own forward may fail on it in any way.
                if np.allclose(self._predict(probe), wanted, atol=0.02 * np.abs(wanted).max()):
                    return
            for key, parameter in own.items():
                setattr(layer, key, parameter)
        self.mirror_head = None
        log.info("Images are not mirrored: the network doesn't end in a linear layer that trains")

    def _muon_for(self, parameters: dict[str, Any]) -> FilterMuon | None:
        settings = self.config.Optimizer
        if not isinstance(settings, Muon):
            return None
        if self.config.AMP.precision(training=True) == "float16":
            raise UserError("Muon can't follow float16's loss scaling; set AMP.dtype to bfloat16")
        layouts = self._framework.como_layers(self.model)
        filters = {
            name: Filters(weight, *layouts.get(name.removesuffix(".conv.weight"), ()))
            for name, weight in parameters.items()
            if weight.ndim == 4
        }
        return FilterMuon(settings, filters, self.library)

    def step(
        self,
        images: np.ndarray,
        targets: np.ndarray,
        lr: float,
        seed: int,
        mirrored: np.ndarray | None = None,
    ) -> Any:
        """One update that lowers -sum(targets * log_softmax(logits)), in `update_freq` pieces.

        `mirrored` marks the images for the mirror head. Returns the logits, for `to_numpy`.
        """
        if mirrored is not None:
            targets = targets_by_half(targets, mirrored)
        if not self.model.training:
            self.model.train()
            for layer in self._frozen:
                layer.eval()
        self._seed(seed)
        count = len(images)
        pieces = max(1, min(self.config.Global.update_freq, count // 2))
        logits = [
            self._backpropagate(images[start:end], targets[start:end], last=end == count)
            for start, end in pairwise(count * piece // pieces for piece in range(pieces + 1))
        ]
        if self._muon:
            self._muon.step(lr)
        self._update(lr)
        if ema := self.config.EMA:
            self._blend(ema.decay_at(self._averaged_steps))
            self._averaged_steps += 1
        return logits, mirrored

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The scored model's logits."""
        if self.scored_model.training:
            self.scored_model.eval()
        return self._predict(images)[:, : self.config.Arch.class_num]

    def refresh_statistics(self, batches: Iterable[np.ndarray]) -> None:
        """Precise batch norm: the scored model's statistics become the means over `batches`."""
        norms = self._trainable_layers(self.scored_model, self.batch_norms).values()
        if not norms:
            return
        self.scored_model.eval()
        momenta, seen = [getattr(norm, self.momentum_name) for norm in norms], 0
        try:
            for images in batches:
                seen += len(images)
                for norm in norms:
                    norm.training = True
                    setattr(norm, self.momentum_name, self._momentum(len(images) / seen))
                self._predict(images)
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.training = False
                setattr(norm, self.momentum_name, momentum)

    def adopt_leaders_statistics(self) -> None:
        """Each process has batch norm statistics of its own, and the first one's are saved."""
        if self._team.size > 1:
            for tensor in self.scored_model.state_dict().values():
                if tensor.ndim == 1:
                    self._team.collectives.broadcast(tensor, 0)

    def to_numpy(self, outputs: Any) -> np.ndarray:
        pieces, mirrored = outputs
        logits = np.concatenate([self._fetch(piece) for piece in pieces])
        return logits if mirrored is None else own_half(logits, mirrored)

    def snapshot(self) -> tuple[Arrays, Arrays]:
        """Copies of the scored weights, and of all else that training needs to carry on."""
        state = self._optimizer_state()
        if self._muon:
            state |= {_MUON + name: self._fetch(it) for name, it in self._muon.velocities.items()}
        if self._average is not None:
            weights = self._framework.get_weights(self.model)
            state |= {_UNAVERAGED + key: array for key, array in weights.items()}
            state[_AVERAGED_STEPS] = np.array(self._averaged_steps)
        weights = self._framework.get_weights(self.scored_model)
        if self.mirror_head:
            weights, second_half = self.mirror_head.split(weights)
            state |= second_half
        return weights, state

    def restore(self, weights: Arrays, state: Arrays) -> None:
        state = dict(state)
        self._averaged_steps = int(state.pop(_AVERAGED_STEPS, 0))
        if self.mirror_head:
            weights = self.mirror_head.join(weights, state)
        self._framework.set_weights(self.scored_model, weights)
        if self._average is not None:
            self._framework.set_weights(self.model, {k: state[_UNAVERAGED + k] for k in weights})
        if self._muon:
            self._muon.velocities = {
                k: self._upload(state[_MUON + k]) for k in self._muon.velocities
            }
        ours = _UNAVERAGED, _MUON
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
    def connect(cls, device: str) -> Any:
        """Join the launcher's other processes. Returns the framework's `distributed` module."""

    @staticmethod
    @abstractmethod
    def has_gpu() -> bool: ...

    @abstractmethod
    def _layers(self, model: Any) -> dict[str, Any]: ...

    @abstractmethod
    def _doubled(self, parameter: Any) -> Any:
        """A linear layer's weight or bias, with each of its outputs twice."""

    @abstractmethod
    def _momentum(self, share: float) -> float:
        """The momentum at which a batch has this share of batch norm's statistics."""

    @abstractmethod
    def _freeze(self) -> dict[str, Any]:
        """Keep gradients from the frozen layers. Returns the parameters that still train."""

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
    def _blend(self, decay: float) -> None:
        """Move the averaged model towards the trained one."""

    @abstractmethod
    def _upload(self, array: np.ndarray) -> Any: ...

    @abstractmethod
    def _fetch(self, tensor: Any) -> np.ndarray: ...

    @abstractmethod
    def _optimizer_state(self) -> Arrays: ...

    @abstractmethod
    def _set_optimizer_state(self, state: Arrays) -> None: ...
