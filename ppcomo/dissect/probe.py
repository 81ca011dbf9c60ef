"""A trained network of either framework: which one, and looking into it while it runs."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from ppcomo.backends import Backend
from ppcomo.blueprints.combinations import MAX
from ppcomo.config import Config, load_config
from ppcomo.data.rng import BatchRng
from ppcomo.data.transform import Transform, apply_transforms
from ppcomo.deploy.inference import prediction_transforms
from ppcomo.dissect.images import WORKERS, Images
from ppcomo.engine.trained import TrainedModel
from ppcomo.models.frameworks import framework_of
from ppcomo.utils.errors import RunError, UserError, suggest
from ppcomo.utils.hooks import forward_hooks, named_layers
from ppcomo.utils.prefetch import prefetch_map
from ppcomo.weights.formats import find_weights

MAX_SIDE = 1024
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
    """Runs the network as its backend does, so Paddle keeps its tuned kernels.

    An image is resized whole: a crop would move the maps away from the masks.
    """

    def __init__(self, backend: Backend, layer: str | None = None, side: int | None = None) -> None:
        if side and side > MAX_SIDE:
            raise UserError(f"the size should be at most {MAX_SIDE} pixels, not {side}")
        self.backend, config = backend, backend.config
        _, height, width = config.Global.eval_shape or config.Global.image_shape
        self._width, self._height = side or width, side or height
        self._transforms = list(filter(_keeps_size, prediction_transforms(config)))
        self._by_name = named_layers(backend.model)
        self.layers = self._list_layers()
        self.layer = self._named(layer) if layer else last_convolutional(self.layers)
        largest = max(it.units * math.prod(it.size) for it in self.layers)
        self._batch_size = min(MAX_BATCH, max(1, BATCH_VALUES // largest))
        como = framework_of(backend.model).como_layers(backend.model)
        split = (it.name for it in self.layers if como.get(it.name, [1])[0] > 1)
        # Only under the maximum does a split win.
        self.como_layers = [name for name in split if self._by_name[name].combine == MAX]

    def describe_preprocessing(self) -> str:
        steps = "".join(f", then {transform.name}" for transform in self._transforms)
        size = f"{self._width} x {self._height} pixels"
        return f"resized whole, with no crop, to {size} (bilinear, antialiased){steps}"

    def maps(
        self, images: Images, indices: Sequence[int], task: str = "Drawing"
    ) -> Iterator[np.ndarray]:
        """The layer's output for each image in turn: units x height x width."""
        for batch in self.batches(images, indices, task):
            yield from self.forward(batch)

    def batches(self, images: Images, indices: Sequence[int], task: str) -> Iterator[np.ndarray]:
        """float32 NCHW, in the order of `indices`, with a progress bar."""

        def resized(index: int) -> Image.Image:
            image = Image.fromarray(images.read(index))
            return image.resize((self._width, self._height), Image.Resampling.BILINEAR)

        def make(start: int) -> np.ndarray:
            chosen = indices[start : start + self._batch_size]
            pixels = np.stack([np.asarray(resized(index)) for index in chosen])
            batch = apply_transforms(self._transforms, pixels, BatchRng.of(0, 0, np.array(chosen)))
            return np.ascontiguousarray(batch).transpose(0, 3, 1, 2)

        with tqdm(desc=task, total=len(indices), leave=False, disable=None) as progress:
            for batch in prefetch_map(make, range(0, len(indices), self._batch_size), WORKERS):
                yield batch
                progress.update(len(batch))

    def forward(self, batch: np.ndarray) -> np.ndarray:
        name = self.layer.name
        outputs = self._run(batch, [name], lambda *call: self.backend.to_numpy([call[-1]]))[0]
        for maps in outputs:
            if not np.isfinite(maps).all():
                raise RunError(f"the output of {name} holds NaN or infinity")
            maps *= np.abs(maps) > _NOISE
        return outputs

    def map_splits(
        self, reduce: Callable[[str, list[np.ndarray]], Any], batches: Iterable[np.ndarray]
    ) -> Iterator[tuple[str, Any]]:
        """For each batch and COMO layer: its name, and `reduce(name, the splits' outputs)`."""

        def hook(name: str, layer: Any, inputs: Any, _: Any) -> tuple[str, Any]:
            splits = [self.backend.to_numpy([it]) for it in layer.responses(*inputs)]
            return name, reduce(name, splits)

        for batch in batches if self.como_layers else ():
            yield from self._run(batch, self.como_layers, hook)

    def _run(
        self, batch: np.ndarray, names: Iterable[str], hook: Callable[..., Any], run: Any = None
    ) -> list[Any]:
        """What `hook(name, layer, inputs, output)` returns as each of these layers finishes."""
        results = []

        def keep(*call: Any) -> None:  # A framework would take a result for the layer's output.
            results.append(hook(*call))

        with forward_hooks({name: self._by_name[name] for name in names}, keep):
            (run or self.backend.predict)(batch)
        return results

    def _list_layers(self) -> list[Layer]:
        """In the order that they finish. One that runs twice has no single output to dissect."""

        def hook(name: str, layer: Any, _: Any, output: Any) -> Layer | None:
            if len(shape := getattr(output, "shape", [])) != 4:
                return None
            return Layer(name, type(layer).__name__, shape[1], (shape[2], shape[3]))

        blank = np.zeros((1, 3, self._height, self._width), np.float32)
        # Not by the backend: the tuned kernels would warn that so many hooks slow them down.
        plainly = partial(framework_of(self.backend.model).trace, self.backend.model)
        try:
            calls = list(filter(None, self._run(blank, self._by_name, hook, plainly)))
        except (ValueError, RuntimeError) as error:
            size = f"{self._width} x {self._height}"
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


def _keeps_size(transform: Transform) -> bool:
    """Tried on a size that no network has, so that the user's own transforms are judged too."""
    blank = np.zeros((1, 1031, 1033, 3), np.uint8)
    return transform(blank, BatchRng.of(0, 0, np.arange(1))).shape == blank.shape


@dataclass(frozen=True)
class Target:
    """A network to dissect. It holds no model, so any number can be compared, one at a time."""

    label: str
    config: Config
    layer: str | None = None
    size: int | None = None
    folder: Path | None = None
    """By default its run's, or `Global.output_dir` for weights that belong to no run."""

    @property
    def weights(self) -> Path:
        path = self.config.Global.pretrained_model or self.config.Global.checkpoints
        assert path is not None  # `open` has refused a config without weights.
        return find_weights(path)

    def open(self) -> Probe:
        # In half precision many activations would tie with their thresholds.
        trained = TrainedModel.of(self.config.updated({"AMP.use_amp": False}))
        return Probe(trained.backend, self.layer, self.size)

    def make_folder(self, layer: str, source: str) -> Path:
        """A folder of its own for each choice of weights, layer, images and size."""
        run = self.weights.parent
        home = run if (run / "config.yaml").exists() else self.config.output_dir
        name = _file_name(f"{self.weights.stem}-{layer}-{source}")
        name += f"-{self.size}px" if self.size else ""
        folder = (self.folder or home / "dissection") / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def config_of_run(place: Path, overrides: Sequence[str] = ()) -> Config:
    """`place` is a run's folder, which stands for its best weights, or other weights in one."""
    place = place.expanduser().absolute()
    run = place if place.is_dir() else place.parent
    if not (run / "config.yaml").is_file():
        raise UserError(f"{place} is not a run: there is no {run / 'config.yaml'}")
    if place == run:
        place = run / ("best_model" if (run / "best_model.pdparams").exists() else "latest")
    weights = f"Global.pretrained_model={place}"
    return load_config(run / "config.yaml", [*overrides, weights], training=False)


def with_distinct_labels(targets: Sequence[Target], folder: Path | None = None) -> list[Target]:
    """With distinct labels and, under `folder` if that is given, a folder each."""
    labels = [target.label for target in targets]
    for detail in (
        [target.weights.parent.name for target in targets],
        [target.weights.stem for target in targets],
        [str(number) for number in range(1, len(targets) + 1)],
    ):
        namesakes, alike = Counter(labels), Counter(zip(labels, detail, strict=True))
        labels = [
            f"{label}, {word}" if alike[label, word] < namesakes[label] else label
            for label, word in zip(labels, detail, strict=True)
        ]
    return [
        replace(target, label=label, folder=folder and folder / _file_name(label))
        for target, label in zip(targets, labels, strict=True)
    ]


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:80]
