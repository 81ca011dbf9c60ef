"""Which images train, which pick the checkpoint, and which only score it. They never overlap."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ppcomo.data.classes import class_count, folders_in_order, with_classes
from ppcomo.data.identity import Inventory, identities, pictures
from ppcomo.data.sections import Sections
from ppcomo.data.source import Dataset, Source
from ppcomo.utils.errors import UserError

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


class Splitter(Sections):
    def for_training(self, *, resumed: bool = False) -> Splits:
        """A `resumed` run keeps its classes, even if they are bare numbers."""
        source = self.settings.loaders.split("Train").dataset
        pool = self.training_pool(source)
        if resumed or self.class_names:
            pool = with_classes(pool, self.class_names)
        self.class_names = pool.class_names
        class_count(pool, self.settings.class_num)
        self.past = replace(self.past, folders=folders_in_order(pool))
        self._count_conflicts(pool, source)
        scorer = (
            self.settings.loaders.split("Eval").dataset if self.settings.eval_during_train else None
        )
        held, scored = NO_PICTURES, {}
        if self._holdout():
            held = self._hold_out(pool, needed=bool(scorer and not self.scored_split(scorer)))
        if scorer:
            scored = self._given_splits(scorer, has_validation=bool(scorer.holdout and len(held)))
        everything = np.concatenate([identities(it) for it in (pool, *scored.values())])
        if scorer:
            pool, scored = self._kept_apart(pool, scored, scorer)
        if scorer and "val" not in scored:
            held = held if self._holdout() else self._hold_out_unasked(pool, has_test=bool(scored))
            scored |= {"val": self._held_out(pool, held)} if len(held) else {}
        train = pool.without(np.isin(pictures(pool), held)).limited(source.limit)
        trained = np.union1d(self.past.trained, pictures(train))
        for name, dataset in scored.items():
            assert scorer
            scored[name] = self._untrained(scorer, dataset, trained).limited(scorer.limit)
        self.announce({"train": train, **scored}, source, scoring=False)
        if not resumed and pool.class_names and len(pool.class_names) == 1:
            raise UserError(
                f"all the training images are of one class, {pool.class_names[0]}. Put them in a "
                "folder for each class, or add a list or table of their labels."
            )
        return Splits(
            train,
            scored.get("val"),
            scored.get("test"),
            Inventory(everything, trained, held, self.past.folders),
        )

    def for_scoring(self) -> Dataset:
        """The validation images if there are any, else the test images, else the held-out ones."""
        scorer, past = self.settings.loaders.split("Eval").dataset, self.past
        excludes = bool(len(past.trained)) and not scorer.standard_split
        if (name := self.scored_split(scorer)) and not scorer.holdout:
            dataset = self.scored_images(scorer, name, identify=excludes)
        else:
            split = self.settings.loaders.Train
            source = split.dataset if split and scorer.holdout else scorer
            dataset, name = self.in_our_classes(self.training_pool(source), source), "train"
            known = np.isin(pictures(dataset), np.union1d(past.trained, past.held_out))
            # Other images than those that the run split are all scored.
            if scorer.holdout or 2 * known.sum() > min(len(known), len(past.trained)):
                dataset, name = self._held_out(dataset, self._hold_out(dataset, needed=True)), "val"
        if scorer.mode == "test" != name and "train" in self.find(scorer, train=False).readers:
            self.warn("There are no labelled test images, so these are the validation images")
        dataset = self._untrained(scorer, dataset, past.trained) if excludes else dataset
        dataset = dataset.limited(scorer.limit)
        self.announce({name: dataset}, scorer, scoring=True)
        return dataset

    def for_calibration(self) -> Dataset:
        source = self.settings.loaders.split("Train").dataset
        pool = with_classes(self.training_pool(source), self.class_names)
        return pool.without(np.isin(pictures(pool), self.past.held_out))

    def scores_held_out(self) -> bool:
        scorer = self.settings.loaders.split("Eval").dataset
        return bool(scorer.holdout) or not self.scored_split(scorer)

    def _given_splits(self, scorer: Source, has_validation: bool) -> dict[str, Dataset]:
        found, name = self.find(scorer, train=scorer.mode == "train"), self.scored_split(scorer)
        # A published set's test images pick the checkpoint, as they do in its papers.
        role = "test" if name == "test" and not scorer.standard_split else "val"
        names = {role: name} if name and not (has_validation and role == "val") else {}
        if name == "val" and "test" in found.readers:
            names["test"] = "test"
        scored = {role: self.scored_images(scorer, name) for role, name in names.items()}
        self.origins |= {role: self.origins[name] for role, name in names.items() if role != name}
        return scored

    def _kept_apart(
        self, pool: Dataset, scored: dict[str, Dataset], scorer: Source
    ) -> tuple[Dataset, dict[str, Dataset]]:
        """A picture that is on both sides is scored, and not trained on."""
        val, test = scored.get("val"), scored.get("test")
        if val and test and (both := np.isin(pictures(val), pictures(test))).any():
            self.warn(f"{both.sum():,} val images are also test images, and pick no checkpoint")
            scored |= {"val": val.without(both)}
            scored = {name: dataset for name, dataset in scored.items() if len(dataset)}
        for name, dataset in list(scored.items()):
            copies = int(np.isin(pictures(dataset), pictures(pool)).sum())
            if not copies or scorer.mode == "train":
                continue
            finding = f"{copies:,} of the {len(dataset):,} {name} images are also training images"
            rest = pool.without(np.isin(pictures(pool), pictures(dataset)))
            if scorer.standard_split:
                self.say(logging.INFO, f"{finding}; {scorer.name} is split as published")
            elif len(np.unique(rest.labels)) == len(np.unique(pool.labels)):
                self.warn(f"{finding}. Those pictures are left out of training")
                pool = rest
            elif copies == len(dataset) and "train" in self.find(scorer, train=False).readers:
                self.warn(f"{finding}, so that split is not used")
                del scored[name]
        return pool, scored

    def _count_conflicts(self, pool: Dataset, source: Source) -> None:
        if not source.standard_split:
            order = np.argsort(pictures(pool), kind="stable")
            same, differ = np.diff(pictures(pool)[order]) == 0, np.diff(pool.labels[order]) != 0
            if len(clashes := np.flatnonzero(same & differ)):
                first, second = (pool.locate(n) for n in order[clashes[0] : clashes[0] + 2])
                self.warn(
                    f"{len(clashes):,} training images repeat a picture under another label, such "
                    f"as {first} and {second}"
                )

    def _untrained(self, scorer: Source, dataset: Dataset, trained: np.ndarray) -> Dataset:
        seen = np.isin(pictures(dataset), trained)
        if scorer.standard_split or scorer.mode == "train" or not seen.any():
            return dataset
        if seen.all():
            self.warn(f"All {len(seen):,} scored images were trained on: none is held out")
            return dataset
        self.warn(f"{seen.sum():,} of {len(seen):,} images were trained on, and are not scored")
        return dataset.without(seen)

    def _holdout(self) -> int | None:
        counts = [split.dataset.holdout for _, split in self.settings.loaders if split]
        return next(filter(None, counts), None)

    def _hold_out_unasked(self, pool: Dataset, *, has_test: bool) -> np.ndarray:
        """With test images to watch, training images are given up only for early stopping."""
        if has_test and not (len(self.past.held_out) or self.settings.early_stopping):
            return NO_PICTURES
        held = self._hold_out(pool, needed=not has_test)
        if not len(held) and not len(self.past.identities):
            self.warn("So early stopping goes by images that the starting weights have seen")
            self.past = Inventory(folders=self.past.folders)
            return self._hold_out(pool, needed=False)
        return held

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
                f"no images can be held out for scoring: {cause}. Give it other images, as val/ "
                "or test/ and without `holdout`."
            )
        if not held.any():
            self.warn(f"No training images can be held out, since {cause}")
        return np.unique(pictures(pool)[held])

    def _held_out(self, pool: Dataset, held: np.ndarray) -> Dataset:
        self.origins["val"] = "held out of the training images"
        return pool.without(~np.isin(pictures(pool), held))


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
