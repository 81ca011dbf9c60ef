"""A config's network with trained weights in it, as every command but `train` needs it."""

from dataclasses import dataclass

from ppcomo.backends import Backend, create_backend
from ppcomo.config import Config
from ppcomo.errors import UserError
from ppcomo.weights.formats import WeightsFile, read_weights
from ppcomo.weights.loading import load_file


@dataclass(frozen=True)
class Trained:
    config: Config
    """With `Arch.class_num` filled in."""
    backend: Backend
    class_names: list[str] | None

    @classmethod
    def of(cls, config: Config) -> "Trained":
        if (path := config.Global.pretrained_model or config.Global.checkpoints) is None:
            raise UserError(
                "no weights were given. Add -o Global.pretrained_model="
                f"{config.output_dir / 'best_model'}, or another file's path."
            )
        file = read_weights(path)
        config = with_classes_of(file, config)
        backend = create_backend(config)
        load_file(backend.model, file)
        return cls(config, backend, file.record.class_names)


def with_classes_of(file: WeightsFile, config: Config) -> Config:
    """The config with `Arch.class_num`, if it was left out, taken from the weights."""
    biases = [file.arrays[key] for key in ("head.fc.bias", "fc.bias") if key in file.arrays]
    count = config.Arch.class_num or file.record.class_num or (biases and biases[0].size)
    if not count:
        raise UserError(f"{file.path} doesn't say how many classes it has; set Arch.class_num")
    return config.updated({"Arch.class_num": count})
