"""Looking into a trained network of either framework while it runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ppcomo.backends import Backend
from ppcomo.dissect.feeding import Feeder, Images
from ppcomo.models.frameworks import framework_of
from ppcomo.utils.errors import RunError, UserError, suggest

Watcher = Callable[[Any, Any, Any], None]
"""Is told a layer, its inputs and its output."""

_METHODS = {
    "paddle": ("named_sublayers", "register_forward_post_hook"),
    "torch": ("named_modules", "register_forward_hook"),
}
MAX_BATCH = 128
BATCH_VALUES = 2**23
"""In the network's largest output, which is what bounds the memory."""
_NOISE = 2.0**-40
"""The tuned kernels' ReLU leaves less than this for zero, which must not pass for activity."""


@dataclass(frozen=True)
class Layer:
    """A layer that puts out maps."""

    name: str
    kind: str
    units: int
    size: tuple[int, int]


class Probe:
    """Runs the network as its backend does, so Paddle keeps its tuned kernels."""

    def __init__(self, backend: Backend, feeder: Feeder, layer: str | None = None) -> None:
        self.backend = backend
        self.feeder = feeder
        list_layers, self._add_hook = _METHODS[backend.config.Global.backend]
        self._by_name = {name: it for name, it in getattr(backend.model, list_layers)() if name}
        self.layers = self._survey()
        self.layer = self._named(layer) if layer else last_convolutional(self.layers)
        largest = max(it.units * math.prod(it.size) for it in self.layers)
        self._batch_size = min(MAX_BATCH, max(1, BATCH_VALUES // largest))
        como = framework_of(backend.model).como_layers(backend.model)
        self.como_layers = [it.name for it in self.layers if como.get(it.name, [1])[0] > 1]

    def maps(
        self, images: Images, indices: Sequence[int], task: str = "Drawing"
    ) -> Iterator[np.ndarray]:
        """The layer's output for each image in turn: units x height x width."""
        for batch in self.batches(images, indices, task):
            yield from self.forward(batch)

    def batches(self, images: Images, indices: Sequence[int], task: str) -> Iterator[np.ndarray]:
        with tqdm(desc=task, total=len(indices), leave=False, disable=None) as progress:
            for batch in self.feeder.batches(images, indices, self._batch_size):
                yield batch
                progress.update(len(batch))

    def forward(self, batch: np.ndarray) -> np.ndarray:
        seen = []
        self._run(batch, {self.layer.name: lambda _, __, output: seen.append(self._fetch(output))})
        for maps in seen[0]:
            if not np.isfinite(maps).all():
                raise RunError(f"the output of {self.layer.name} holds NaN or infinity")
            maps *= np.abs(maps) > _NOISE
        return seen[0]

    def watch_splits(
        self, batch: np.ndarray, names: Iterable[str], see: Callable[[str, list[np.ndarray]], None]
    ) -> None:
        """Tell `see` each of these COMO layers' names and the outputs of its splits."""

        def watch(name: str, layer: Any, inputs: Any, _: Any) -> None:
            see(name, list(map(self._fetch, layer.responses(*inputs))))

        self._run(batch, {name: partial(watch, name) for name in names})

    def _fetch(self, tensor: Any) -> np.ndarray:
        return self.backend.to_numpy([tensor])

    def _run(self, batch: np.ndarray, watchers: Mapping[str, Watcher]) -> None:
        hooks = [getattr(self._by_name[name], self._add_hook)(it) for name, it in watchers.items()]
        try:
            self.backend.predict(batch)
        finally:
            for hook in hooks:
                hook.remove()

    def _survey(self) -> list[Layer]:
        """In the order that they finish. One that runs twice has no single output to dissect."""
        calls = []

        def note(name: str, layer: Any, _: Any, output: Any) -> None:
            if len(shape := getattr(output, "shape", [])) == 4:
                calls.append(Layer(name, type(layer).__name__, shape[1], (shape[2], shape[3])))

        blank = np.zeros((1, 3, self.feeder.height, self.feeder.width), np.float32)
        try:
            self._run(blank, {name: partial(note, name) for name in self._by_name})
        except (ValueError, RuntimeError) as error:
            size = f"{self.feeder.width} x {self.feeder.height}"
            raise UserError(f"the network fails on images of {size} pixels: {error}") from None
        counts = Counter(call.name for call in calls)
        return [call for call in calls if counts[call.name] == 1]

    def _named(self, name: str) -> Layer:
        layers = {layer.name: layer for layer in self.layers}
        if name not in layers:
            near = [it for it in layers if it.count(".") <= name.count(".")]
            raise UserError(
                f"{self.backend.config.Arch.name} has no layer {name} that puts out maps. "
                f"{suggest(name, near or layers)} --list-layers shows them all."
            )
        return layers[name]


def last_convolutional(layers: Sequence[Layer]) -> Layer:
    """The last convolution with all that follows before any pooling: norm, shortcut, ReLU."""
    places = [place for place, layer in enumerate(layers) if layer.kind.lower() == "conv2d"]
    if not places:
        raise UserError("the network has no convolution; choose a layer with --layer")
    chosen = layers[places[-1]]
    for layer in layers[places[-1] :]:
        if "Pool" in layer.kind or layer.size != chosen.size:
            break
        chosen = layer
    return chosen
