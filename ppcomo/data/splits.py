"""Which images train, which pick the checkpoint, and which only score it. They never overlap."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ppcomo.data.classes import folder_names, with_classes
from ppcomo.data.identity import Inventory, identified, identities, pictures
from ppcomo.data.source import Dataset, Found, Request, Source
from ppcomo.errors import UserError

if TYPE_CHECKING:
    from ppcomo.config import Config

log = logging.getLogger(__name__)
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 10_000
NO_PICTURES = np.empty(0, np.int64)


@dataclass(frozen=True)
class Splits:
    train: Dataset
    val: Dataset | None
    """What picks `best_model`, and may stop the run."""
    test: Dataset | None
    inventory: Inventory

    @property
    def watched(self) -> Dataset | None:
        """What is scored after each epoch."""
        return self.val or self.test


@dataclass
class Splitter:
    """`past` is what the network has been through, and `class_names` are its classes."""

    config: "Config"
    past: Inventory = field(default_factory=Inventory)
    class_names: list[str] | None = None
    read_all: bool = False
    quiet: bool = False
    warnings: list[str] = field(default_factory=list)
    _found: dict[str, Found] = field(default_factory=dict)
    _origins: dict[str, str] = field(default_factory=dict)

    def for_training(self, *, numbered: bool = False) -> Splits:
        """`numbered` is for a network whose classes have no names."""
        source, settings = self.config.split("Train").dataset, self.config.Global
        pool = self._training_pool(source)
        if numbered or self.class_names:
            pool = with_classes(pool, self.class_names)
        self.class_names = pool.class_names
        scorer = self.config.split("Eval").dataset if settings.eval_during_train else None
        held = NO_PICTURES
        if self._holdout():
            held = self._hold_out(pool, needed=bool(scorer and not self._part_name(scorer)))
        validates_on_held = bool(scorer and scorer.holdout and len(held))
        scored = self._given_splits(scorer, validates_on_held) if scorer else {}
        everything = np.concatenate([identities(it) for it in (pool, *scored.values())])
        if scorer:
            pool, scored = self._kept_apart(pool, scored, scorer)
        if scorer and "val" not in scored:
            wanted = len(self.past.held_out) or settings.early_stop_patience or not scored
            if wanted and not self._holdout():
                held = self._hold_out(pool, needed=not scored)
            if wanted and not len(held) and not len(self.past.identities):
                self._warn("So early stopping goes by images that the starting weights have seen")
                self.past = Inventory()
                held = self._hold_out(pool, needed=False)
            if len(held):
                scored["val"] = self._held_out(pool, held)
        train = pool.without(np.isin(pictures(pool), held)).limited(source.limit)
        trained = np.union1d(self.past.trained, pictures(train))
        if scorer:
            scored = {
                name: self._untrained(scorer, it, trained).limited(scorer.limit)
                for name, it in scored.items()
            }
        self._announce({"train": train, **scored}, source, scoring=False)
        if not numbered and pool.class_names and len(pool.class_names) == 1:
            raise UserError(
                f"all the training images are of one class, {pool.class_names[0]}, so there is nothing "
                "to learn. Put them in a folder for each class, or add a list or table of labels."
            )
        inventory = Inventory(everything, trained, held)
        return Splits(train, scored.get("val"), scored.get("test"), inventory)

    def for_scoring(self) -> Dataset:
        """The validation images if there are any, else the test images, else the held-out ones."""
        scorer = self.config.split("Eval").dataset
        name = self._part_name(scorer)
        if name and not scorer.holdout:
            dataset = self._scored_part(scorer, name)
        else:
            pool = with_classes(self._training_pool(self._pool_source()), self.class_names)
            if scorer.holdout or self.past.shares_most_with(identities(pool)):
                dataset, name = self._held_out(pool, self._hold_out(pool, needed=True)), "val"
            else:  # Other images than the run's: all of them.
                dataset, name = pool, "train"
        if len(self.past.trained):
            dataset = self._untrained(scorer, dataset, self.past.trained)
        dataset = dataset.limited(scorer.limit)
        self._announce({name: dataset}, scorer, scoring=True)
        return dataset

    def for_calibration(self) -> Dataset:
        source = self.config.split("Train").dataset
        pool = with_classes(self._training_pool(source), self.class_names)
        return pool.without(np.isin(pictures(pool), self.past.held_out))

    def scores_held_out(self) -> bool:
        scorer = self.config.split("Eval").dataset
        return bool(scorer.holdout) or not self._part_name(scorer)

    def find(self, source: Source, *, train: bool) -> Found:
        settings, names = self.config.Global, self.class_names
        request = Request(
            settings.data_dir, train, names, settings.image_column, settings.label_column
        )
        # Both sections often name one folder, which is then walked once.
        where = source.model_dump(exclude=set(Source.model_fields), exclude_none=True)
        key = repr([source.name, where, train if where or source.standard_split else None])
        if key not in self._found:
            self._found[key] = source.find(request)
        return self._found[key]

    def _pool_source(self) -> Source:
        """A folder that only the section `Eval` names is its own training split."""
        scorer, split = self.config.split("Eval").dataset, self.config.DataLoader.Train
        return split.dataset if split and scorer.holdout else scorer

    def _part_name(self, scorer: Source) -> str | None:
        return scorer.scored_part(self.find(scorer, train=scorer.mode == "train"))

    def _read(self, source: Source, name: str) -> Dataset:
        found = self.find(source, train=name == "train")
        self._origins[name] = found.origins.get(name, "")
        return source.read_part(found, name)

    def _identified(self, source: Source, dataset: Dataset, name: str) -> Dataset:
        place = source.place(self.config.Global.data_dir)
        return identified(dataset, name, place, self.past, read_all=self.read_all)

    def _training_pool(self, source: Source) -> Dataset:
        found = self.find(source, train=True)
        name = source.mode if source.mode and source.mode in found.readers else "train"
        pool = self._identified(source, self._read(source, name), "train")
        self._origins["train"] = self._origins[name]
        return pool

    def _scored_part(self, scorer: Source, name: str) -> Dataset:
        dataset = with_classes(self._read(scorer, name), self.class_names)
        if dataset.class_names and not self.class_names and not scorer.standard_split:
            dataset = self._numbered_as_in_training(dataset)
        return self._identified(scorer, dataset, name)

    def _numbered_as_in_training(self, dataset: Dataset) -> Dataset:
        """Named classes, for a network that knows only a list's numbers."""
        split = self.config.DataLoader.Train
        if split and "train" in (found := self.find(split.dataset, train=True)).readers:
            listed = split.dataset.read_part(found, "train")
            if listed.class_names:
                return with_classes(dataset, listed.class_names)
            if folders := folder_names(listed.images, listed.labels.tolist()):
                names = [folders.get(label, str(label)) for label in range(max(folders) + 1)]
                return replace(with_classes(dataset, names), class_names=None)
            raise UserError(
                f"the training list numbers its classes, but {dataset.locate(0)} and the others "
                "to be scored have only names for theirs. Score a list with the same numbers."
            )
        return dataset

    def _given_splits(self, scorer: Source, has_validation: bool) -> dict[str, Dataset]:
        found, name = self.find(scorer, train=scorer.mode == "train"), self._part_name(scorer)
        # A published set's test images pick the checkpoint, as they do in its papers.
        role = "test" if name == "test" and not scorer.standard_split else "val"
        names = {role: name} if name and not (has_validation and role == "val") else {}
        if name == "val" and "test" in found.readers:
            names["test"] = "test"
        scored = {role: self._scored_part(scorer, name) for role, name in names.items()}
        self._origins |= {role: self._origins[name] for role, name in names.items() if role != name}
        return scored

    def _kept_apart(
        self, pool: Dataset, scored: dict[str, Dataset], scorer: Source
    ) -> tuple[Dataset, dict[str, Dataset]]:
        """A picture that is on both sides is scored, and not trained on."""
        for name, dataset in list(scored.items()):
            copies = int(np.isin(pictures(dataset), pictures(pool)).sum())
            if not copies or scorer.mode == "train":
                continue
            finding = f"{copies:,} of the {len(dataset):,} {name} images are also training images"
            rest = pool.without(np.isin(pictures(pool), pictures(dataset)))
            if scorer.standard_split:
                self._say(logging.INFO, f"{finding}; {scorer.name} is split as published")
            elif len(np.unique(rest.labels)) == len(np.unique(pool.labels)):
                self._warn(f"{finding}. Those pictures are left out of training")
                pool = rest
            elif copies == len(dataset) and "train" in self.find(scorer, train=False).readers:
                self._warn(f"{finding}, so that split is not used")
                del scored[name]
        return pool, scored

    def _untrained(self, scorer: Source, dataset: Dataset, trained: np.ndarray) -> Dataset:
        seen = np.isin(pictures(dataset), trained)
        if scorer.standard_split or scorer.mode == "train" or not seen.any():
            return dataset
        if seen.all():
            self._warn(f"All {len(seen):,} scored images were trained on: none is held out")
            return dataset
        self._warn(f"{seen.sum():,} of {len(seen):,} images were trained on, and are not scored")
        return dataset.without(seen)

    def _holdout(self) -> int | None:
        return next(
            filter(None, (it and it.dataset.holdout for _, it in self.config.DataLoader)), None
        )

    def _hold_out(self, pool: Dataset, *, needed: bool) -> np.ndarray:
        """The pictures of `pool` that are held out: the same as before, or else a new draw."""
        asked = self._holdout()
        if asked and asked >= len(pool):
            raise UserError(f"there are only {len(pool)} training images, too few for `holdout`")
        count = asked or min(max(round(HELD_OUT_SHARE * len(pool)), 1), MOST_HELD_OUT)
        fresh = ~np.isin(pictures(pool), self.past.trained)
        held = fresh & np.isin(pictures(pool), self.past.held_out)
        if 2 * held.sum() <= min(count, len(self.past.held_out)):
            if fresh.sum() >= count:
                held[:] = False
                held[fresh] = _draw(pool.without(~fresh), count, every_class=not asked)
            elif needed:
                held = fresh
        cause = "each class has just one" if fresh.any() else "the network has trained on them"
        if needed and not held.any():
            raise UserError(
                f"no images can be held out for scoring: {cause}. Score val/ or test/ images instead, "
                "without `holdout`; or train with -o Global.eval_during_train=false."
            )
        if not held.any():
            self._warn(f"No training images can be held out, since {cause}")
        return np.unique(pictures(pool)[held])

    def _held_out(self, pool: Dataset, held: np.ndarray) -> Dataset:
        self._origins["val"] = "held out of the training images"
        return pool.without(~np.isin(pictures(pool), held))

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        self._say(logging.WARNING, message)

    def _say(self, level: int, message: str) -> None:
        log.log(logging.DEBUG if self.quiet else level, "%s", message)

    def _announce(self, datasets: Mapping[str, Dataset], source: Source, *, scoring: bool) -> None:
        uses = {"train": "to train on", "val": "to validate on", "test": "to test on"}
        parts = [
            f"{len(datasets[name]):,} images {'to score' if scoring else use}"
            + (f" ({self._origins[name]})" if self._origins.get(name) else "")
            for name, use in uses.items()
            if name in datasets
        ]
        first = next(iter(datasets.values()))
        names = first.class_names or [str(label) for label in np.unique(first.labels)]
        classes = f"{len(names):,} classes ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        notes = dict.fromkeys(note for found in self._found.values() for note in found.notes)
        place = source.name if source.standard_split else source.place(self.config.Global.data_dir)
        found = "; ".join([", ".join(parts), *notes])
        self._say(logging.INFO, f"Found {classes} in {place}: {found}")


def _draw(dataset: Dataset, count: int, *, every_class: bool) -> np.ndarray:
    """About `count` images, each class in proportion. Copies go together, and no class goes whole.

    Pictures are taken in the order of their digests, so names and places have no part in it.
    """
    ids, firsts, copies = np.unique(pictures(dataset), return_index=True, return_counts=True)
    _, labels, sizes = np.unique(dataset.labels[firsts], return_inverse=True, return_counts=True)
    ranks = np.empty(len(ids), int)
    ranks[np.argsort(labels, kind="stable")] = np.concatenate(list(map(np.arange, sizes)))
    turns = np.where(ranks, (ranks + 0.5) / sizes[labels], 0)
    order = np.argsort(turns, kind="stable")
    order = order[(ranks + 1 < sizes[labels])[order]]
    taken = (np.cumsum(copies[order]) <= count) | (every_class & (ranks[order] == 0))
    return np.isin(pictures(dataset), ids[order[taken]])
