"""Compare finished runs: tables and plots, as Markdown, CSV and one HTML page."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ppcomo.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run's folder, or a folder of runs"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("output/report"), help="default: output/report"
    )
    parser.add_argument("--title", default="Results")
    parser.add_argument(
        "--baseline",
        default="plain",
        metavar="VARIANT",
        help="what gains are measured from, as the table names it; default: plain",
    )


def run(args: Namespace) -> None:
    from ppcomo.experiments.report import write_report
    from ppcomo.experiments.runs import Run, read_runs
    from ppcomo.experiments.variants import variant
    from ppcomo.models import list_models

    models = list_models()
    runs: dict[Path, Run] = {}
    for given in args.runs:
        if not (found := read_runs(given)):
            raise UserError(f"{given} holds no run: a folder with config.yaml and metrics.jsonl")
        found.sort(key=lambda it: (models.index(it.config.Arch.name), variant(it.config)))
        runs |= {it.folder.resolve(): it for it in found}
    print(write_report(list(runs.values()), args.output, args.title, args.baseline))
