"""Score the weights in Global.pretrained_model on the evaluation data."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ppcomo.cli.arguments import add_config, config_from
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--details",
        type=Path,
        metavar="FOLDER",
        help="also write each class's precision, recall and F1, a picture of the confusion "
        "matrix, and each image's prediction",
    )


def run(args: Namespace) -> None:
    config = config_from(args)
    from ppcomo.backends import init_process_group
    from ppcomo.engine.evaluation import evaluate, log_evaluation
    from ppcomo.engine.inputs import evaluation_batches
    from ppcomo.engine.predictions import Predictions
    from ppcomo.engine.trained import TrainedModel

    group = init_process_group(config.Global.backend, config.Global.device)
    trained = TrainedModel.of(config)
    batches = evaluation_batches(trained.config, trained.scored_images(), group)
    if args.details:
        if args.details.is_file():
            raise UserError(f"--details {args.details} is a file, not a folder")
        args.details.mkdir(parents=True, exist_ok=True)
    log.info("Evaluating %s with %s", config.Arch.name, trained.backend.describe())
    predictions = Predictions(batches, trained.class_names)
    metrics = evaluate(trained.backend.predict, batches, trained.config, predictions.observe)
    log_evaluation(0, metrics, config)
    if args.details:
        predictions.write(args.details)
    if group.is_main:
        print(json.dumps(metrics.scores()))
