"""Read every image that a config names, and list the problems."""

import logging
from argparse import Namespace

from ppcomo.cli.arguments import add_config, config_from
from ppcomo.errors import UserError

log = logging.getLogger(__name__)
add_arguments = add_config


def run(args: Namespace) -> None:
    config = config_from(args)
    from ppcomo.engine.checking import find_problems

    count = 0
    for problem in find_problems(config):
        print(problem, flush=True)
        count += 1
    if count:
        raise UserError(f"found {count} problem{'s' * (count > 1)}")
    log.info("No problems found")
