"""A network to dissect: its weights, the layer, and where the findings go."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ppcomo.config import Config, load_config
from ppcomo.dissect.feeding import Feeder
from ppcomo.dissect.probe import Probe
from ppcomo.engine.trained import Trained
from ppcomo.utils.errors import UserError
from ppcomo.weights.formats import find_weights


@dataclass(frozen=True)
class Subject:
    """It holds no model, so that any number of networks can be compared, one at a time."""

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
        trained = Trained.of(self.config.updated({"AMP.use_amp": False}))
        return Probe(trained.backend, Feeder.of(trained.config, self.size), self.layer)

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


def told_apart(subjects: Sequence[Subject], folder: Path | None = None) -> list[Subject]:
    """With distinct labels and, under `folder` if that is given, a folder each."""
    labels = [subject.label for subject in subjects]
    for detail in (
        [subject.weights.parent.name for subject in subjects],
        [subject.weights.stem for subject in subjects],
        [str(number) for number in range(1, len(subjects) + 1)],
    ):
        namesakes, alike = Counter(labels), Counter(zip(labels, detail, strict=True))
        labels = [
            f"{label}, {word}" if alike[label, word] < namesakes[label] else label
            for label, word in zip(labels, detail, strict=True)
        ]
    return [
        replace(subject, label=label, folder=folder and folder / _file_name(label))
        for subject, label in zip(subjects, labels, strict=True)
    ]


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:80]
