"""Read every image that a config names, and list the problems."""

import logging
from argparse import Namespace

from ppcomo.cli.arguments import add_config, config_from
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
add_arguments = add_config


def run(args: Namespace) -> None:
    config = config_from(args, training=True)
    from ppcomo.data.splits import Splitter
    from ppcomo.engine.checking import find_problems

    if config.DataLoader.Eval:
        config = config.updated({"Global.eval_during_train": True})
    splitter, count = Splitter(config.data_settings(), read_all=True), 0
    for problem in find_problems(config, splitter):
        print(problem, flush=True)
        count += 1
    if count:
        raise UserError(f"found {count} problem{'s' * (count > 1)}")
    if splitter.warnings:
        print(*splitter.warnings, sep="\n")
    log.info("Nothing would stop a run" if splitter.warnings else "No problems found")
