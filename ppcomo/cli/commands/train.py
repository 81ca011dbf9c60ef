"""Train a network, or carry on with the run in Global.output_dir."""

import json
from argparse import Namespace

from ppcomo.cli.arguments import add_config, config_from

add_arguments = add_config


def run(args: Namespace) -> None:
    config = config_from(args, training=True)
    from ppcomo.engine.training import train
    from ppcomo.team import join_team

    history = train(config)
    if join_team(config.Global.backend, config.Global.device).leads:
        print(json.dumps(history[-1]))
