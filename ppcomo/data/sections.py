"""Reading what a config's `Train` and `Eval` sections name, in the classes of one network."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ppcomo.data.classes import folders_in_order, with_classes
from ppcomo.data.identity import Inventory, identified, identities
from ppcomo.data.settings import DataSettings
from ppcomo.data.source import Dataset, Found, Request, Source
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Sections:
    """`past` is what the network has been through, and `class_names` are its classes."""

    settings: DataSettings
    past: Inventory = field(default_factory=Inventory)
    class_names: list[str] | None = None
    read_all: bool = False
    quiet: bool = False
    warnings: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(default_factory=dict)
    _found: dict[str, Found] = field(default_factory=dict)
    _read_now: list[np.ndarray] = field(default_factory=list)

    def find(self, source: Source, *, train: bool) -> Found:
        settings, names = self.settings, self.class_names
        request = Request(
            settings.data_dir, train, names, settings.image_column, settings.label_column
        )
        # Both sections often name one folder, which is then walked once.
        where = source.model_dump(exclude=set(Source.model_fields), exclude_none=True)
        key = repr([source.name, where, train if where or source.standard_split else None])
        if key not in self._found:
            self._found[key] = source.find(request)
        return self._found[key]

    def scored_split(self, scorer: Source) -> str | None:
        return scorer.scored_part(self.find(scorer, train=scorer.mode == "train"))

    def training_pool(self, source: Source) -> Dataset:
        found = self.find(source, train=True)
        name = source.mode if source.mode and source.mode in found.readers else "train"
        pool = self._identified(source, self._read(source, name), "train")
        self.origins["train"] = self.origins[name]
        return pool

    def scored_images(self, scorer: Source, name: str, *, identify: bool = True) -> Dataset:
        dataset = self.in_our_classes(self._read(scorer, name), scorer)
        return self._identified(scorer, dataset, name) if identify else dataset

    def _read(self, source: Source, name: str) -> Dataset:
        found = self.find(source, train=name == "train")
        self.origins[name] = found.origins.get(name, "")
        return source.read_part(found, name)

    def _identified(self, source: Source, dataset: Dataset, name: str) -> Dataset:
        place = source.place(self.settings.data_dir)
        # A file must be the same picture in every split, whether or not that one was decoded.
        known = replace(
            self.past, identities=np.concatenate([self.past.identities, *self._read_now])
        )
        dataset = identified(dataset, name, place, known, read_all=self.read_all)
        self._read_now.append(identities(dataset))
        return dataset

    def in_our_classes(self, dataset: Dataset, source: Source) -> Dataset:
        """A network that knows only a list's numbers goes by the folders that those had."""
        if self.class_names or source.standard_split:
            return with_classes(dataset, self.class_names)
        own, folders = dataset.class_names or folders_in_order(dataset), self.past.folders
        if own and folders and {it for it in own if it[0] != "/"} <= set(folders):
            return replace(with_classes(dataset, folders), class_names=None)
        dataset = with_classes(dataset, None)
        if dataset.class_names and (folders or len(self.past.trained)):
            raise UserError(
                f"the network's classes are a list's numbers, but {dataset.locate(0)} and the "
                "others to be scored have only names. Score a list with the same numbers."
            )
        if dataset.class_names:
            self.warn("The weights don't name their classes, so these are taken in order of name")
        return dataset

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        self.say(logging.WARNING, message)

    def say(self, level: int, message: str) -> None:
        log.log(logging.DEBUG if self.quiet else level, "%s", message)

    def announce(self, datasets: Mapping[str, Dataset], source: Source, *, scoring: bool) -> None:
        uses = {"train": "to train on", "val": "to validate on", "test": "to test on"}
        parts = [
            f"{len(datasets[name]):,} images {'to score' if scoring else use}"
            + (f" ({self.origins[name]})" if self.origins.get(name) else "")
            for name, use in uses.items()
            if name in datasets
        ]
        first = next(iter(datasets.values()))
        names = first.class_names or [str(label) for label in np.unique(first.labels)]
        classes = f"{len(names):,} classes ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        notes = dict.fromkeys(note for found in self._found.values() for note in found.notes)
        place = source.name if source.standard_split else source.place(self.settings.data_dir)
        found = "; ".join([", ".join(parts), *notes])
        self.say(logging.INFO, f"Found {classes} in {place}: {found}")
