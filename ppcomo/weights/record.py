"""What a weights file says about itself."""

from typing import Any

from pydantic import BaseModel, ValidationError

from ppcomo.utils.errors import UserError

FORMAT = 2


class Preprocessing(BaseModel, frozen=True, defer_build=True):
    """How the network's images are prepared, in the words of a config."""

    image_shape: tuple[int, int, int]
    preset: str | None
    transforms: list[dict[str, Any]]
    """Those of evaluation."""
    pixel_levels: tuple[float, ...] | None


class Record(BaseModel, frozen=True, defer_build=True):
    """Empty for a file that ppcomo didn't write."""

    format: int = FORMAT
    network: dict[str, Any] | None = None
    """The name and the settings that the model was built from."""
    class_names: list[str] | None = None
    class_num: int | None = None
    preprocessing: Preprocessing | None = None
    code: dict[str, str] = {}
    """Digests of the user's own files that shaped the network."""
    trained_on: int | None = None
    """The fingerprint of the training images."""
    checkpoint: str | None = None
    """The mark that the three files of one checkpoint share."""

    @classmethod
    def parse(cls, text: str | bytes | None, source: object) -> "Record":
        try:
            record = cls.model_validate_json(text or "{}")
        except ValidationError:
            raise UserError(f"{source} is damaged or cut short") from None
        if record.format > FORMAT:
            raise UserError(f"{source} is in format {record.format}; upgrade ppcomo to read it")
        return record


def network_of(model: object) -> dict[str, Any] | None:
    """The name and settings that `build_model` made this model from."""
    return getattr(model, "ppcomo_network", None)
