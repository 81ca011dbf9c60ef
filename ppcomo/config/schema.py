"""The sections of a config: PaddleClas's schema, with keys of our own."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from ppcomo import loss
from ppcomo.blueprints.registry import MODELS
from ppcomo.config.layers import set_key
from ppcomo.config.paddleclas import with_our_arch
from ppcomo.data.images import Levels
from ppcomo.data.settings import DataLoader, DataSettings, Split
from ppcomo.data.transform import TRANSFORMS, Preset, Transform, default_transforms
from ppcomo.loss.cross_entropy import CELoss
from ppcomo.metric import Metrics
from ppcomo.optimizer import OPTIMIZERS, Optimizer
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import FrameworkName
from ppcomo.utils.registry import Listed, Named
from ppcomo.utils.settings import (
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
from ppcomo.weights.record import Preprocessing

Shape = tuple[Literal[3], Count, Count]
SETTLED_AT_THE_START = (
    *("Global.transforms", "Global.mirror_head", "Global.precise_bn", "Global.pixel_levels"),
    *("EMA.warmup", "Global.image_column", "Global.label_column"),
)
"""Left null, these get a value when a run starts, and keep it whenever the run goes on."""


def _default_data_dir() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("PPCOMO_DATA") or user_cache_path("ppcomo"))


class Global(Settings):
    backend: FrameworkName = "paddle"
    device: Literal["auto", "cpu", "gpu"] = "auto"
    seed: Whole = Field(default=0, lt=2**32)
    epochs: Count = 200
    image_shape: Shape = (3, 224, 224)
    eval_shape: Shape | None = None
    transforms: Preset | None = None
    mirror_head: bool | None = None
    pixel_levels: Levels | None = None
    data_dir: Location = Field(default_factory=_default_data_dir, validate_default=True)
    image_column: str | None = None
    label_column: str | None = None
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


OneLoss = Annotated[
    list[Annotated[loss.Loss, Listed(loss.LOSSES)]], Field(min_length=1, max_length=1)
]


class Loss(Settings):
    Train: OneLoss = [CELoss()]  # noqa: RUF012 (pydantic copies it)
    Eval: OneLoss = [CELoss()]  # noqa: RUF012


class Metric(Settings):
    Train: Metrics = Field(default_factory=list)
    Eval: Metrics = Field(default_factory=list)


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
        return self.DataLoader.split(name)

    def optimizer(self) -> _Optimizer:
        if self.Optimizer is None:
            raise UserError("the config has no Optimizer section")
        return self.Optimizer

    def data_settings(self) -> DataSettings:
        it = self.Global
        return DataSettings(
            *(self.DataLoader, it.data_dir, it.image_column, it.label_column),
            *(self.Arch.class_num, it.eval_during_train, bool(it.early_stop_patience)),
        )

    def to_tree(self) -> dict[str, Any]:
        """Every setting, defaults included, as plain data that validates to this config."""
        return self.model_dump(mode="json")

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """A copy with the given dotted keys set."""
        tree = self.to_tree()
        for key, value in values.items():
            set_key(tree, key, value)
        return validate(Config, tree)

    def default_transforms(self, name: str) -> list[Transform]:
        """Those of the section `name` if it lists none."""
        settings, training = self.Global, name == "Train"
        _, height, width = (not training and settings.eval_shape) or settings.image_shape
        preset = settings.transforms or "whole_image"
        ops = default_transforms(height, width, training=training, preset=preset)
        return validate(Infer, {"transforms": ops}).transforms or []

    def has_default_transforms(self, name: str) -> bool:
        split = getattr(self.DataLoader, name)
        return not split or split.dataset.transform_ops in (None, self.default_transforms(name))

    def with_default_transforms(self, changes: Mapping[str, Any] = {}) -> "Config":
        """A copy with `changes`, whose default transforms are written out and follow them."""
        names = [name for name, it in self.DataLoader if it and self.has_default_transforms(name)]
        config = self.updated(changes) if changes else self
        key, write = "DataLoader.{}.dataset.transform_ops", Listed(TRANSFORMS).write
        ops = {key.format(it): list(map(write, config.default_transforms(it))) for it in names}
        return config.updated(ops) if ops else config

    def evaluation_transforms(self) -> list[Transform]:
        if (split := self.DataLoader.Eval) and split.dataset.transform_ops is not None:
            return split.dataset.transform_ops
        return self.Infer.transforms or self.default_transforms("Eval")

    def preprocessing(self) -> Preprocessing:
        return Preprocessing(
            image_shape=self.Global.image_shape,
            preset=self.Global.transforms,
            transforms=list(map(Listed(TRANSFORMS).write, self.evaluation_transforms())),
            pixel_levels=self.Global.pixel_levels,
        )

    def settled(self, run: "Config | None" = None) -> "Config":
        """With `SETTLED_AT_THE_START` as in the `run` that this continues, or as for a new one."""
        preset = self.Global.transforms or "whole_image"
        values: dict[str, Any] = {
            "Global.transforms": preset,
            "Global.mirror_head": preset == "whole_image" and self.has_default_transforms("Train"),
            "Global.precise_bn": True,
            "EMA.warmup": True,
        }
        changes = {}
        for key in SETTLED_AT_THE_START:
            section, name = key.split(".")
            if (ours := getattr(self, section)) and getattr(ours, name) is None:
                theirs = run and getattr(run, section)
                changes[key] = getattr(theirs, name) if theirs else values.get(key)
        return self.with_default_transforms(changes)
