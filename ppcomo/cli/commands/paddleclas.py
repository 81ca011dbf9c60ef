"""Run a PaddleClas script, such as tools/train.py, with COMO networks and the tuned kernels."""

import runpy
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path

from ppcomo.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-accelerate",
        dest="accelerate",
        action="store_false",
        help="run the network on stock Paddle, not on the tuned CPU kernels",
    )
    parser.add_argument("script", type=Path, help="in a PaddleClas checkout, or one of your own")
    parser.add_argument("arguments", nargs=REMAINDER, help="passed on to the script")


def run(args: Namespace) -> None:
    script = args.script.resolve()
    if not script.is_file():
        raise UserError(f"{args.script}: no such script. Give one like PaddleClas/tools/train.py")
    from ppcomo import plugin

    checkouts = [it for it in (*script.parents, Path.cwd()) if (it / "ppcls/__init__.py").is_file()]
    sys.path[:0] = map(str, [script.parent, *checkouts[:1]])
    # A checkout's own scripts never import the wheel, which is slow to import.
    plugin.register("ppcls" if checkouts and script.parent.name == "tools" else None)
    sys.argv = [str(args.script), *args.arguments]
    with plugin.accelerating() if args.accelerate else nullcontext():
        runpy.run_path(str(script), run_name="__main__")
