"""The data that a config names, checked against its network."""

import logging
from dataclasses import dataclass

from ppcomo.config import Config
from ppcomo.data.batches import Batches
from ppcomo.data.source import Dataset
from ppcomo.engine.losses import CELoss
from ppcomo.errors import UserError
from ppcomo.team import ALONE, Team

log = logging.getLogger(__name__)
MAX_IMPLIED_CLASSES = 1_000_000


def class_count(config: Config, dataset: Dataset) -> int:
    """`Arch.class_num`, or the data's number of classes if that is left out."""
    given = config.Arch.class_num
    if dataset.class_names is None:
        count = given or min(max(int(dataset.labels.max()), 0) + 1, MAX_IMPLIED_CLASSES)
    else:
        count = len(dataset.class_names)
        if given not in (None, count):
            raise UserError(f"Arch.class_num is {given}, but the data set has {count} classes")
    dataset.check_labels(count)
    return count


def evaluation_batches(
    config: Config, class_names: list[str] | None, team: Team = ALONE
) -> Batches:
    split = config.split("Eval")
    dataset = split.dataset.load(config.Global.data_dir, train=False, class_names=class_names)
    count = class_count(config, dataset)
    if class_names and dataset.class_names and class_names != dataset.class_names:
        raise UserError(
            f"the network was trained on other classes ({', '.join(class_names[:3])}, ...) than "
            f"those of {split.dataset.name} ({', '.join(dataset.class_names[:3])}, ...)"
        )
    return Batches(dataset, split, count, training=False, team=team)


@dataclass(frozen=True)
class TrainingInputs:
    config: Config
    """With `Arch.class_num` filled in."""
    team: Team
    loss: CELoss
    train: Batches
    eval: Batches | None

    @classmethod
    def of(cls, config: Config, team: Team = ALONE) -> "TrainingInputs":
        split, settings = config.split("Train"), config.Global
        dataset = split.dataset.load(settings.data_dir, train=True)
        count = class_count(config, dataset)
        config = config.updated({"Arch.class_num": count})
        train = Batches(
            dataset,
            split,
            count,
            training=True,
            seed=settings.seed,
            batches_per_step=settings.update_freq,
            team=team,
        )
        loss = config.Loss.Train[0].for_labels(dataset.labels, count)
        if settings.eval_during_train:
            evaluation = evaluation_batches(config, dataset.class_names, team)
            return cls(config, team, loss, train, evaluation)
        if settings.early_stop_patience:
            raise UserError("Global.early_stop_patience needs Global.eval_during_train")
        return cls(config, team, loss, train, None)

    @property
    def class_names(self) -> list[str] | None:
        return self.train.dataset.class_names

    def fingerprints(self) -> list[int]:
        return [batches.dataset.fingerprint() for batches in (self.train, self.eval) if batches]


def report_skipped(batches: Batches) -> None:
    """Say what the pass just made left out."""
    shares = batches.team.each(lambda: batches.skipped)
    if skipped := {index: why for share in shares for index, why in share.items()}:
        log.warning("Skipped %d unreadable images; first: %s", len(skipped), skipped[min(skipped)])
        if len(skipped) == len(batches.dataset):
            raise UserError("none of the images can be read; `ppcomo check` says why")
        batches.skipped.clear()
