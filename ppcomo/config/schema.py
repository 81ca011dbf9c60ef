"""The sections of a config: PaddleClas's schema, with keys of our own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from ppcomo.components import Listed, Named
from ppcomo.config.layers import set_key
from ppcomo.config.paddleclas import with_our_arch
from ppcomo.data.source import SOURCES, Source
from ppcomo.data.transform import TRANSFORMS, Transform, default_transforms
from ppcomo.engine.losses import LOSSES, CELoss
from ppcomo.engine.metrics import METRICS, TopkAcc
from ppcomo.engine.optimizers import OPTIMIZERS, Optimizer
from ppcomo.errors import UserError
from ppcomo.frameworks import FrameworkName
from ppcomo.models import MODELS
from ppcomo.settings import (
    INHERITED,
    Amount,
    Count,
    Fraction,
    Location,
    Settings,
    Whole,
    key_error,
    validate,
)


def _default_data_dir() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("PPCOMO_DATA") or user_cache_path("ppcomo"))


class Global(Settings):
    backend: FrameworkName = "paddle"
    device: Literal["auto", "cpu", "gpu"] = "auto"
    seed: Whole = Field(default=0, lt=2**32)
    epochs: Count = 200
    image_shape: tuple[Literal[3], Count, Count] = (3, 224, 224)
    data_dir: Location = Field(default_factory=_default_data_dir, validate_default=True)
    output_dir: Location | None = None
    save_inference_dir: Location = Field(default=Path("inference"), validate_default=True)
    pretrained_model: Location | None = None
    checkpoints: Location | None = None
    save_interval: Count = 10
    keep_checkpoints: Whole = 3
    eval_during_train: bool = True
    eval_interval: Count = 1
    print_batch_step: Count = 50
    use_visualdl: bool = True
    update_freq: Count = 1
    freeze: list[str] = Field(default_factory=list)
    early_stop_patience: Count | None = None
    precise_bn: bool | None = None
    mirror_head: bool | None = None
    to_static: bool | None = None
    tuned_kernels: bool = True
    use_dali: Literal[False] = False
    use_multilabel: Literal[False] = False
    eval_mode: Literal["classification"] = "classification"


class Arch(Settings):
    """`name` and `class_num`, then the options of the model that `name` picks."""

    model_config = ConfigDict(extra="allow")

    name: str
    class_num: Count | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _check_options(cls, given: Any, handler: Any) -> "Arch":
        arch = handler(given)
        if "image_size" in arch.model_extra:
            raise key_error("image_size", "is taken from Global.image_shape; set that")
        try:
            kind = MODELS[arch.name].options
        except UserError as error:
            raise key_error("name", str(error)) from None
        options = kind.model_validate({**arch.model_extra, INHERITED: given.get(INHERITED, ())})
        complete = options.model_dump(exclude={"class_num", "image_size"})
        return handler({**complete, "name": arch.name, "class_num": arch.class_num})


class Amp(Settings):
    use_amp: bool = False
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    use_fp16_test: bool = False
    level: Literal["O1", "O2"] = "O1"
    use_promote: bool = False
    scale_loss: Amount = 2.0**15
    use_dynamic_loss_scaling: bool = True

    @model_validator(mode="before")
    @classmethod
    def _on_in_older_configs(cls, given: Any) -> Any:
        """PaddleClas's older configs have no `use_amp`: the section itself turns AMP on."""
        is_theirs = isinstance(given, Mapping) and "scale_loss" in given
        return {"use_amp": True, **given} if is_theirs else given

    @model_validator(mode="after")
    def _float32_weights(self) -> "Amp":
        if self.use_amp and self.level == "O2":
            raise key_error("level", "O2 is not supported: weights stay in float32, so set O1")
        return self

    def precision(self, *, training: bool) -> str:
        return self.dtype if self.use_amp and (training or self.use_fp16_test) else "float32"


class Ema(Settings):
    decay: Fraction = 0.9999
    warmup: bool | None = None

    def decay_at(self, step: int) -> float:
        """The warm-up averages about the last tenth of the steps, so the start is forgotten."""
        return self.decay if self.warmup is False else min(self.decay, step / (step + 9))


OneLoss = Annotated[list[Annotated[CELoss, Listed(LOSSES)]], Field(min_length=1, max_length=1)]


class Loss(Settings):
    Train: OneLoss = Field(default_factory=lambda: [CELoss()])
    Eval: OneLoss = Field(default_factory=lambda: [CELoss()])


class Metric(Settings):
    Train: list[Annotated[TopkAcc, Listed(METRICS)]] = Field(default_factory=list)
    Eval: list[Annotated[TopkAcc, Listed(METRICS)]] = Field(default_factory=list)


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


class Topk(Settings):
    name: Literal["Topk"] = "Topk"
    topk: Count = 5
    class_id_map_file: Location | None = None


class Infer(Settings):
    infer_imgs: str | None = None
    batch_size: Count = 64
    transforms: list[Annotated[Transform, Listed(TRANSFORMS)]] | None = None
    PostProcess: Topk = Field(default_factory=Topk)


# A field hides the class of the same name, so `Config` annotates with these.
_Global = Global
_Arch = Arch
_Loss = Loss
_Metric = Metric
_DataLoader = DataLoader
_Infer = Infer
_Optimizer = Annotated[Optimizer, Named(OPTIMIZERS)]


class Config(Settings):
    Global: _Global = Field(default_factory=_Global)
    Arch: _Arch
    AMP: Amp = Field(default_factory=Amp)
    EMA: Ema | None = None
    Loss: _Loss = Field(default_factory=_Loss)
    Optimizer: _Optimizer | None = None
    DataLoader: _DataLoader = Field(default_factory=_DataLoader)
    Metric: _Metric = Field(default_factory=_Metric)
    Infer: _Infer = Field(default_factory=_Infer)

    @model_validator(mode="before")
    @classmethod
    def _paddleclas_arch(cls, given: Any) -> Any:
        return with_our_arch(given)

    @property
    def image_size(self) -> int:
        return max(self.Global.image_shape[1:])

    @property
    def output_dir(self) -> Path:
        return self.Global.output_dir or Path("output", self.Arch.name).absolute()

    def model_options(self) -> dict[str, Any]:
        """The arguments of `build_model`."""
        return {**dict(self.Arch), "image_size": self.image_size, "backend": self.Global.backend}

    def split(self, name: Literal["Train", "Eval"]) -> Split:
        if (split := getattr(self.DataLoader, name)) is None:
            raise UserError(f"the config has no DataLoader.{name} section")
        return split

    def to_tree(self) -> dict[str, Any]:
        """Every setting, defaults included, as plain data that validates to this config."""
        return self.model_dump(mode="json")

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """A copy with the given dotted keys set."""
        tree = self.to_tree()
        for key, value in values.items():
            set_key(tree, key, value)
        return validate(Config, tree)

    def with_default_transforms(self) -> "Config":
        """A copy in which a data set without `transform_ops` has those that suit the image size."""
        _, height, width = self.Global.image_shape
        key = "DataLoader.{}.dataset.transform_ops"
        missing = {
            key.format(name): default_transforms(height, width, training=name == "Train")
            for name, split in self.DataLoader
            if split and split.dataset.transform_ops is None
        }
        return self.updated(missing) if missing else self
