"""The base of everything that a config can set, and the wording of its errors."""

import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from ppcomo.utils.errors import UserError, suggest

INHERITED = "_inherited_"
"""Lists the keys that a section took over from a component of another name."""


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


def _absolute(value: Any) -> Path:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path) or value == "":
        raise ValueError(f"should be a path, not {value!r}")
    return Path(os.path.abspath(Path(str(value)).expanduser()))  # noqa: PTH100 (keeps links)


Location = Annotated[Path, BeforeValidator(_absolute)]
"""A path, made absolute so that a saved config means the same from any folder."""
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_flag)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_flag)]


def key_error(key: str, message: str) -> PydanticCustomError:
    """An error about one key of the section being validated; `message` continues its name."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


class Settings(BaseModel):
    """Typed, immutable settings. A null stands for the default, and unknown keys are refused."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        known, inherited = cls.model_fields, given.get(INHERITED, ())
        kept = {}
        for key, value in given.items():
            if key in known or (cls.model_config["extra"] == "allow" and key != INHERITED):
                kept[key] = value
            elif key != INHERITED and key not in inherited and value is not None:
                hint = suggest(str(key), known)
                raise key_error(str(key), f"is not a setting of {cls.__name__}. {hint}")
        return {key: value for key, value in kept.items() if value is not None}


def validate[S: Settings](kind: type[S], given: Any, source: str | None = None) -> S:
    """`given` as `kind`, or a UserError that has a line for each mistake, led by `source`."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        lead = f"{source}: " if source else ""
        raise UserError("\n".join(lead + _explain(item) for item in error.errors()[:5])) from None


def _explain(error: ErrorDetails) -> str:
    context = error.get("ctx", {})
    # Pydantic names the members of a union in the path, in a form that no key has.
    path = [str(step) for step in error["loc"] if "[" not in str(step)]
    key = ".".join([*path, context["key"]] if "key" in context else path)
    found = reprlib.repr(error["input"])
    match error["type"]:
        case "key":
            problem = error["msg"]
        case "missing":
            problem = "is required"
        case "value_error":
            problem = str(context["error"])
        case "too_long":
            problem = f"takes at most {context['max_length']}, not {found}"
        case "model_type" | "dict_type":
            problem = f"should hold `key: value` settings, not {found}"
        case _:
            problem = f"{error['msg'].removeprefix('Input ')}, not {found}"
    return f"{key} {problem}".strip()
