"""The `DataLoader` section of a config, and the other settings that decide a run's images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from ppcomo.data.source import SOURCES, Source
from ppcomo.utils.errors import UserError
from ppcomo.utils.registry import Named
from ppcomo.utils.settings import Count, Settings, Whole, key_error


class Sampler(Settings):
    name: Literal["DistributedBatchSampler", "BatchSampler"] = "DistributedBatchSampler"
    batch_size: Count = 128
    drop_last: bool = False
    shuffle: bool = True


class Loader(Settings):
    num_workers: Whole = Field(default=2, le=256)
    use_shared_memory: bool = True
    skip_unreadable: bool = False
    cache_mb: Whole = 1024


class Split(Settings):
    dataset: Annotated[Source, Named(SOURCES)]
    sampler: Sampler = Field(default_factory=Sampler)
    loader: Loader = Field(default_factory=Loader)


class DataLoader(Settings):
    Train: Split | None = None
    Eval: Split | None = None

    @field_validator("Eval")
    @classmethod
    def _scores_real_images(cls, split: Split | None) -> Split | None:
        if split and split.dataset.batch_transform_ops:
            raise key_error("dataset.batch_transform_ops", "mixes images, which is for training")
        if split and split.sampler.drop_last:
            raise key_error("sampler.drop_last", "must be false: evaluation counts every image")
        return split

    @model_validator(mode="after")
    def _one_split(self) -> "DataLoader":
        """Sections that drew their images differently would share some."""
        for key in ("holdout", "split_seed"):
            given = {getattr(split.dataset, key, None) for _, split in self if split} - {None}
            if len(given) > 1:
                raise key_error(f"Eval.dataset.{key}", "should be the same as that of Train")
        return self

    def split(self, name: Literal["Train", "Eval"]) -> Split:
        if (split := getattr(self, name)) is None:
            raise UserError(f"the config has no DataLoader.{name} section")
        return split


@dataclass(frozen=True)
class DataSettings:
    loaders: DataLoader
    data_dir: Path
    image_column: str | None
    label_column: str | None
    class_num: int | None
    eval_during_train: bool
    early_stopping: bool
