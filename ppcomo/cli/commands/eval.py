"""Score the weights in Global.pretrained_model on the evaluation data."""

import json
import logging
from argparse import Namespace

from ppcomo.cli.arguments import add_config, config_from

log = logging.getLogger(__name__)
add_arguments = add_config


def run(args: Namespace) -> None:
    config = config_from(args)
    from ppcomo.engine.evaluation import evaluate
    from ppcomo.engine.inputs import evaluation_batches
    from ppcomo.engine.reporting import log_evaluation
    from ppcomo.engine.trained import Trained

    trained = Trained.of(config)
    batches = evaluation_batches(trained.config, trained.class_names)
    log.info("Evaluating %s with %s", config.Arch.name, trained.backend.describe())
    tally = evaluate(trained.backend.predict, batches, trained.config)
    log_evaluation(0, tally)
    print(json.dumps(tally.scores()))
