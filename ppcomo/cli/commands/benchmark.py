"""Time ppcomo beside its peers on this machine. Run it while nothing else does."""

import pkgutil
from argparse import ArgumentParser, Namespace

from ppcomo.benchmark import SUITES
from ppcomo.cli.arguments import add_overrides, positive
from ppcomo.utils.errors import UserError, suggest

DEFAULT_SUITES = ["training", "evaluation", "input", "startup"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)}; by default {', '.join(DEFAULT_SUITES)}",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        default=[],
        help="such as ResNet50_COMO; for accelerate, also mobilenet_v2 or PPLCNet_x1_0",
    )
    parser.add_argument("--sizes", nargs="+", type=positive, default=[], help="in pixels")
    parser.add_argument("--batches", nargs="+", type=positive, default=[], help="batch sizes")
    parser.add_argument(
        "--peers",
        nargs="+",
        default=[],
        help="for training and evaluation, any of torch, paddle and plain",
    )
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16", "int8"], default=[])
    parser.add_argument("--rounds", type=positive, default=3, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least length of a turn")
    add_overrides(parser, example="Arch.width=24")


def run(args: Namespace) -> None:
    from ppcomo.benchmark.timing import BenchmarkOptions, describe_machine

    for name in args.suites:
        if name not in SUITES:
            raise UserError(f"{name} is not a suite. {suggest(name, SUITES)}")
    options = BenchmarkOptions(
        **{field: getattr(args, field) for field in BenchmarkOptions.__dataclass_fields__}
    )
    print(describe_machine(), flush=True)
    for name in args.suites or DEFAULT_SUITES:
        suite = pkgutil.resolve_name(SUITES[name])
        print(f"\n## {suite.__doc__.strip()}\n\n{suite(options)}", flush=True)
