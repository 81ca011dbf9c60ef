"""The arguments that several commands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ppcomo.config import Config


def add_overrides(parser: ArgumentParser, example: str = "Global.epochs=10") -> None:
    parser.add_argument(
        "-o",
        "--override",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"change a setting, such as -o {example}; may be repeated",
    )


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        required=True,
        help="a YAML file, a shipped config's name, or a run's folder",
    )
    add_overrides(parser)


def config_from(args: Namespace, *, training: bool = False) -> "Config":
    from ppcomo.config import load_config

    return load_config(args.config, args.overrides, training=training)


def positive(text: str) -> int:
    """An argument's type: a whole number above zero."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
