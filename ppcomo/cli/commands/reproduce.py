"""Run a table or figure of the paper, or your own queue of trainings, then report.

Finished runs are skipped, whichever experiment trained them, and broken ones are continued.
"""

import json
import logging
import math
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ppcomo.cli.arguments import add_overrides, positive
from ppcomo.utils.errors import UserError
from ppcomo.utils.frameworks import require

log = logging.getLogger(__name__)
UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
RESERVE_SHARE, MAX_RESERVE_SECONDS = 0.1, 30
"""Of a time limit, kept back for the last save and the report."""


def duration(text: str) -> float:
    """Seconds, from `90`, `45m` or `1h30m`."""
    piece = r"(\d+(?:\.\d+)?)(?:([dhms])(?:ays?|ours?|in(?:utes?)?|ec(?:onds?)?)?|$)"
    text = "".join(text.lower().split())
    if len(text) > 40 or not re.fullmatch(f"(?:{piece})+", text):
        raise ValueError(text)
    return sum(float(count) * UNITS[unit or "s"] for count, unit in re.findall(piece, text))


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("experiment", help="a shipped one, such as table3, or a YAML file")
    parser.add_argument("--seeds", nargs="+", type=seeds, default=[], help="such as 0 1 2")
    parser.add_argument(
        "--models",
        nargs="+",
        default=[],
        help="only these, each with its COMO variants; or patterns, such as 'VGG*'",
    )
    parser.add_argument("--datasets", nargs="+", default=[], help="only these, such as Food101")
    parser.add_argument(
        "--scale",
        choices=["paper", "small"],
        default="paper",
        help="small: the width and the schedule of cifar100_small",
    )
    parser.add_argument(
        "--time-limit", type=duration, help="such as 600, 45m or 8h; the same command continues"
    )
    parser.add_argument(
        "--output", type=Path, help="holds runs/, and each experiment's report; default: output"
    )
    parser.add_argument(
        "--jobs",
        type=positive,
        default=1,
        help="runs at a time; one small network can't fill a GPU",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would run")
    add_overrides(parser)


def run(args: Namespace) -> int:
    limit = math.inf if args.time_limit is None else args.time_limit
    deadline = time.monotonic() + limit - min(RESERVE_SHARE * limit, MAX_RESERVE_SECONDS)
    from ppcomo.config.layers import parse_override
    from ppcomo.experiments import eta, experiment, jobs, queue

    given = dict(map(parse_override, args.overrides))
    if "Arch.name" in given:
        raise UserError("-o Arch.name would make every run the same; choose with --models")
    if "Global.seed" in given and args.seeds:
        raise UserError("give the seeds with --seeds or with -o Global.seed, not both")
    root = Path(args.output or given.get("Global.output_dir") or "output").expanduser().absolute()
    path = experiment.find_experiment(args.experiment)
    study = experiment.load_experiment(path, args.overrides)
    overrides = [*(experiment.small_scale() if args.scale == "small" else ()), *args.overrides]
    all_seeds = [seed for some in args.seeds for seed in some]
    configs = experiment.load_configs(path, overrides, all_seeds, args.models, args.datasets)
    study.finish.check_configs(configs)
    if not args.dry_run:
        study.finish.check()
        (root / "runs").mkdir(parents=True, exist_ok=True)

    planned = jobs.plan(configs, root / "runs")
    if study.skip_missing_data:
        planned = jobs.with_data_at_hand(planned, path.stem)
    unfinished = [job for job in planned if not job.finished_run()]
    for backend in {job.config.Global.backend for job in unfinished}:
        require(backend)
    print(eta.describe(planned, limit), file=sys.stdout if args.dry_run else sys.stderr)
    if args.dry_run:
        return 0

    failures, interrupted = queue.run_queue(unfinished, deadline, args.jobs)
    runs = [run for job in planned if (run := job.finished_run())]
    if runs and not interrupted:
        (root / path.stem).mkdir(parents=True, exist_ok=True)
        study.finish(runs, root / path.stem)
    for job, failure in failures.items():
        log.error("%s failed: %s", job, failure.message)
    if left := max(0, len(planned) - len(runs) - len(failures)):
        log.info("Stopped; runs to go: %d. Run the same command to continue.", left)
    print(json.dumps({"finished": len(runs), "failed": len(failures), "left": left}))
    statuses = {failure.status for failure in failures.values()}
    return 1 if interrupted or statuses - {2} else 2 if statuses else 0
