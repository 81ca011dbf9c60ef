"""Train a network, or carry on with the run in Global.output_dir."""

import json
from argparse import Namespace

from ppcomo.cli.arguments import add_config, config_from

add_arguments = add_config


def run(args: Namespace) -> None:
    config = config_from(args, training=True)
    from ppcomo.backends import init_process_group
    from ppcomo.engine.trainer import train

    history = train(config)
    if init_process_group(config.Global.backend, config.Global.device).is_main:
        print(json.dumps(history[-1]))
