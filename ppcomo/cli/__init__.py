"""The command line. Each module in `commands/` is a command with `add_arguments` and `run`."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ppcomo import process
from ppcomo.cli import commands
from ppcomo.utils.errors import RunError, UserError
from ppcomo.utils.logs import logging_to_console
from ppcomo.utils.user_code import import_file
from ppcomo.utils.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 the user's mistake, 1 anything else."""
    parser = _parser()
    args = parser.parse_args(argv)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    process.tune()
    try:
        with logging_to_console():
            for path in [*args.early_imports, *args.imports]:
                import_file(path)
            status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return _fail("interrupted", 1)
    except UserError as error:
        return _fail(error, 2)
    except (PermissionError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error, 2)
    except (RunError, OSError) as error:
        return _fail(error, 1)
    except ModuleNotFoundError as error:
        advice = "In a checkout, run `make install`, then activate .venv."
        return _fail(f"this Python ({sys.executable}) lacks {error.name}. {advice}", 2)


def _fail(message: object, status: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ppcomo", description="Train, evaluate and deploy COMO (COnvolutional MaxOut) networks."
    )
    parser.add_argument("--version", action="version", version=f"ppcomo {__version__}")
    _add_import_option(parser, "early_imports")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = subparsers.add_parser(found.name, help=summary, description=module.__doc__)
        _add_import_option(command, "imports")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _add_import_option(parser: argparse.ArgumentParser, destination: str) -> None:
    parser.add_argument(
        "--import",
        dest=destination,
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a Python file that registers your own models, data sets or transforms",
    )
