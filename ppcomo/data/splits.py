"""Which images train, which pick the checkpoint, and which only score it. They never overlap."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ppcomo.data.classes import class_count, folders_in_order, with_classes
from ppcomo.data.identity import NO_HASHES, Inventory, identified
from ppcomo.data.settings import DataSettings
from ppcomo.data.source import Dataset, Layout, Request, Source
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 10_000


@dataclass(frozen=True)
class Splits:
    train: Dataset
    val: Dataset | None
    """What picks `best_model`, and may stop the run."""
    test: Dataset | None
    inventory: Inventory

    @property
    def monitored(self) -> Dataset | None:
        """What is scored after each epoch."""
        return self.val or self.test


@dataclass
class Splitter:
    """Reads the `Train` and `Eval` sections for a network with that `past` and `class_names`."""

    settings: DataSettings
    past: Inventory = field(default_factory=Inventory)
    class_names: list[str] | None = None
    read_all: bool = False
    quiet: bool = False
    warnings: list[str] = field(default_factory=list)
    _layouts: dict[str, Layout] = field(default_factory=dict)
    _identities: list[np.ndarray] = field(default_factory=list)

    def for_training(self, *, resumed: bool = False) -> Splits:
        """A `resumed` run keeps its classes, even if they are bare numbers."""
        loaders = self.settings.loaders
        source = loaders.split("Train").dataset
        pool = self._training_pool(source)
        if resumed or self.class_names:
            pool = with_classes(pool, self.class_names)
        self.class_names = pool.class_names
        class_count(pool, self.settings.class_num)
        self.past = replace(self.past, folders=folders_in_order(pool))
        self._warn_of_conflicts(pool, source)
        scorer = loaders.split("Eval").dataset if self.settings.eval_during_train else None
        held, scored = NO_HASHES, {}
        if self._holdout():
            held = self._hold_out(pool, needed=bool(scorer and not self._eval_split(scorer)))
        if scorer:
            scored = self._given_splits(scorer, has_validation=bool(scorer.holdout and len(held)))
            pool, scored = self._remove_overlap(pool, scored, scorer)
        if scorer and "val" not in scored:
            held = held if self._holdout() else self._auto_hold_out(pool, has_test=bool(scored))
            scored |= {"val": _held_out(pool, held)} if len(held) else {}
        train = pool.without(np.isin(pool.hashes, held)).limited(source.limit)
        trained = np.union1d(self.past.trained, train.hashes)
        for name, dataset in scored.items():
            assert scorer
            scored[name] = self._without_trained(scorer, dataset, trained).limited(scorer.limit)
        self._announce({"train": train, **scored}, source, scoring=False)
        if not resumed and pool.class_names and len(pool.class_names) == 1:
            raise UserError(
                f"all the training images are of one class, {pool.class_names[0]}. Put them in a "
                "folder for each class, or add a list or table of their labels."
            )
        inventory = Inventory(np.concatenate(self._identities), trained, held, self.past.folders)
        return Splits(train, scored.get("val"), scored.get("test"), inventory)

    def for_scoring(self) -> Dataset:
        """The validation images if there are any, else the test images, else the held-out ones."""
        scorer, past = self.settings.loaders.split("Eval").dataset, self.past
        excludes = bool(len(past.trained)) and not scorer.standard_split
        if (name := self._eval_split(scorer)) and not scorer.holdout:
            dataset = self._scored_images(scorer, name, identify=excludes)
        else:
            split = self.settings.loaders.Train
            source = split.dataset if split and scorer.holdout else scorer
            dataset, name = self._in_our_classes(self._training_pool(source), source), "train"
            known = np.isin(dataset.hashes, np.union1d(past.trained, past.held_out))
            # Other images than those that the run split are all scored.
            if scorer.holdout or 2 * known.sum() > min(len(known), len(past.trained)):
                dataset, name = _held_out(dataset, self._hold_out(dataset, needed=True)), "val"
        if scorer.mode == "test" != name and "train" in self.find(scorer, train=False).readers:
            self._warn("There are no labelled test images, so these are the validation images")
        dataset = self._without_trained(scorer, dataset, past.trained) if excludes else dataset
        dataset = dataset.limited(scorer.limit)
        self._announce({name: dataset}, scorer, scoring=True)
        return dataset

    def for_calibration(self) -> Dataset:
        source = self.settings.loaders.split("Train").dataset
        pool = with_classes(self._training_pool(source), self.class_names)
        return pool.without(np.isin(pool.hashes, self.past.held_out))

    def scores_held_out(self) -> bool:
        scorer = self.settings.loaders.split("Eval").dataset
        return bool(scorer.holdout) or not self._eval_split(scorer)

    def _given_splits(self, scorer: Source, has_validation: bool) -> dict[str, Dataset]:
        name = self._eval_split(scorer)
        # A published set's test images pick the checkpoint, as they do in its papers.
        role = "test" if name == "test" and not scorer.standard_split else "val"
        names = {role: name} if name and not (has_validation and role == "val") else {}
        if name == "val" and "test" in self.find(scorer, train=False).readers:
            names["test"] = "test"
        return {role: self._scored_images(scorer, name) for role, name in names.items()}

    def _remove_overlap(
        self, pool: Dataset, scored: dict[str, Dataset], scorer: Source
    ) -> tuple[Dataset, dict[str, Dataset]]:
        """A picture that is on both sides is scored, and not trained on."""
        val, test = scored.get("val"), scored.get("test")
        if val and test and (both := np.isin(val.hashes, test.hashes)).any():
            self._warn(f"{both.sum():,} val images are also test images, and pick no checkpoint")
            scored |= {"val": val.without(both)}
            scored = {name: dataset for name, dataset in scored.items() if len(dataset)}
        for name, dataset in list(scored.items()):
            copies = int(np.isin(dataset.hashes, pool.hashes).sum())
            if not copies or scorer.mode == "train":
                continue
            finding = f"{copies:,} of the {len(dataset):,} {name} images are also training images"
            rest = pool.without(np.isin(pool.hashes, dataset.hashes))
            if scorer.standard_split:
                self._say(logging.INFO, f"{finding}; {scorer.name} is split as published")
            elif len(np.unique(rest.labels)) == len(np.unique(pool.labels)):
                self._warn(f"{finding}. Those pictures are left out of training")
                pool = rest
            elif copies == len(dataset) and "train" in self.find(scorer, train=False).readers:
                self._warn(f"{finding}, so that split is not used")
                del scored[name]
        return pool, scored

    def _warn_of_conflicts(self, pool: Dataset, source: Source) -> None:
        if not source.standard_split:
            order = np.argsort(pool.hashes, kind="stable")
            same, differ = np.diff(pool.hashes[order]) == 0, np.diff(pool.labels[order]) != 0
            if len(clashes := np.flatnonzero(same & differ)):
                first, second = (pool.locate(n) for n in order[clashes[0] : clashes[0] + 2])
                self._warn(
                    f"{len(clashes):,} training images repeat a picture under another label, such "
                    f"as {first} and {second}"
                )

    def _without_trained(self, scorer: Source, dataset: Dataset, trained: np.ndarray) -> Dataset:
        seen = np.isin(dataset.hashes, trained)
        if scorer.standard_split or scorer.mode == "train" or not seen.any():
            return dataset
        if seen.all():
            self._warn(f"All {len(seen):,} scored images were trained on: none is held out")
            return dataset
        self._warn(f"{seen.sum():,} of {len(seen):,} images were trained on, and are not scored")
        return dataset.without(seen)

    def _holdout(self) -> int | None:
        counts = [split.dataset.holdout for _, split in self.settings.loaders if split]
        return next(filter(None, counts), None)

    def _auto_hold_out(self, pool: Dataset, *, has_test: bool) -> np.ndarray:
        """With test images to monitor, training images are given up only for early stopping."""
        if has_test and not (len(self.past.held_out) or self.settings.early_stopping):
            return NO_HASHES
        held = self._hold_out(pool, needed=not has_test)
        if not len(held) and not len(self.past.identities):
            self._warn("So early stopping goes by images that the starting weights have seen")
            self.past = Inventory(folders=self.past.folders)
            return self._hold_out(pool, needed=False)
        return held

    def _hold_out(self, pool: Dataset, *, needed: bool) -> np.ndarray:
        """The pictures of `pool` that are held out: the same as before, or else a new draw."""
        asked = self._holdout()
        if asked and asked >= len(pool):
            raise UserError(f"there are only {len(pool)} training images, too few for `holdout`")
        count = asked or min(max(round(HELD_OUT_SHARE * len(pool)), 1), MOST_HELD_OUT)
        fresh = ~np.isin(pool.hashes, self.past.trained)
        held = fresh & np.isin(pool.hashes, self.past.held_out)
        if 2 * held.sum() <= min(count, len(self.past.held_out)):
            if fresh.sum() >= count:
                held[:] = False
                held[fresh] = _draw(pool.without(~fresh), count, every_class=not asked)
            elif needed:
                held = fresh
        cause = "each class has just one" if fresh.any() else "the network has trained on them"
        if needed and not held.any():
            raise UserError(
                f"no images can be held out for scoring: {cause}. Give it other images, as val/ "
                "or test/ and without `holdout`."
            )
        if not held.any():
            self._warn(f"No training images can be held out, since {cause}")
        return np.unique(pool.hashes[held])

    def find(self, source: Source, *, train: bool) -> Layout:
        it = self.settings
        request = Request(it.data_dir, train, self.class_names, it.image_column, it.label_column)
        # Both sections often name one folder, which is then walked once.
        where = source.model_dump(exclude=set(Source.model_fields), exclude_none=True)
        key = repr([source.name, where, train if where or source.standard_split else None])
        if key not in self._layouts:
            self._layouts[key] = source.find(request)
        return self._layouts[key]

    def _eval_split(self, scorer: Source) -> str | None:
        return scorer.eval_split(self.find(scorer, train=scorer.mode == "train"))

    def _training_pool(self, source: Source) -> Dataset:
        readers = self.find(source, train=True).readers
        name = source.mode if source.mode and source.mode in readers else "train"
        return self._identified(source, self._read(source, name), "train")

    def _scored_images(self, scorer: Source, name: str, *, identify: bool = True) -> Dataset:
        dataset = self._in_our_classes(self._read(scorer, name), scorer)
        return self._identified(scorer, dataset, name) if identify else dataset

    def _read(self, source: Source, name: str) -> Dataset:
        return source.read_split(self.find(source, train=name == "train"), name)

    def _identified(self, source: Source, dataset: Dataset, name: str) -> Dataset:
        place = source.place(self.settings.data_dir)
        # A file must be the same picture in every split, whether or not that one was decoded.
        known = replace(self.past, identities=np.vstack([self.past.identities, *self._identities]))
        dataset = identified(dataset, name, place, known, read_all=self.read_all)
        self._identities.append(dataset.identities)
        return dataset

    def _in_our_classes(self, dataset: Dataset, source: Source) -> Dataset:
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
            self._warn("The weights don't name their classes, so these are taken in order of name")
        return dataset

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        self._say(logging.WARNING, message)

    def _say(self, level: int, message: str) -> None:
        log.log(logging.DEBUG if self.quiet else level, "%s", message)

    def _announce(self, datasets: Mapping[str, Dataset], source: Source, *, scoring: bool) -> None:
        uses = {"train": "to train on", "val": "to validate on", "test": "to test on"}
        parts = [
            f"{len(datasets[name]):,} images {'to score' if scoring else use}"
            + (f" ({datasets[name].origin})" if datasets[name].origin else "")
            for name, use in uses.items()
            if name in datasets
        ]
        first = next(iter(datasets.values()))
        names = first.class_names or [str(label) for label in np.unique(first.labels)]
        classes = f"{len(names):,} classes ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        notes = dict.fromkeys(note for it in self._layouts.values() for note in it.notes)
        place = source.name if source.standard_split else source.place(self.settings.data_dir)
        found = "; ".join([", ".join(parts), *notes])
        self._say(logging.INFO, f"Found {classes} in {place}: {found}")


def _held_out(pool: Dataset, held: np.ndarray) -> Dataset:
    dataset = pool.without(~np.isin(pool.hashes, held))
    return replace(dataset, origin="held out of the training images")


def _draw(dataset: Dataset, count: int, *, every_class: bool) -> np.ndarray:
    """About `count` images, each class in proportion. Copies go together, and no class goes whole.

    Pictures are taken in the order of their digests, so names and places have no part in it.
    """
    ids, firsts, copies = np.unique(dataset.hashes, return_index=True, return_counts=True)
    _, labels, sizes = np.unique(dataset.labels[firsts], return_inverse=True, return_counts=True)
    ranks = np.empty(len(ids), int)
    ranks[np.argsort(labels, kind="stable")] = np.concatenate(list(map(np.arange, sizes)))
    turns = np.where(ranks, (ranks + 0.5) / sizes[labels], 0)
    order = np.argsort(turns, kind="stable")
    order = order[(ranks + 1 < sizes[labels])[order]]
    taken = (np.cumsum(copies[order]) <= count) | (every_class & (ranks[order] == 0))
    return np.isin(dataset.hashes, ids[order[taken]])
