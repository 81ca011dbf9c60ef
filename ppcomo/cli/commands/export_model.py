"""Export the weights in Global.pretrained_model to Global.save_inference_dir, checked."""

import json
import os
from argparse import ArgumentParser, Namespace

from ppcomo.cli.arguments import add_config, config_from
from ppcomo.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--format", choices=["paddle", "onnx"], default="paddle", help="by default paddle"
    )
    parser.add_argument(
        "--precision",
        choices=["fp32", "bf16", "int8"],
        default="fp32",
        help="by default fp32; int8 is for onnx, and is calibrated on training images",
    )
    parser.add_argument(
        "--max-loss",
        type=float,
        default=1.0,
        metavar="POINTS",
        help="how much top-1 accuracy bf16 or int8 may lose; by default 1",
    )


def run(args: Namespace) -> None:
    if not args.max_loss >= 0:
        raise UserError(f"--max-loss should be 0 or more, not {args.max_loss}")
    config = config_from(args)
    os.environ.setdefault("GLOG_minloglevel", "2")  # Paddle warns of its internals as it traces.
    from ppcomo.deploy.exporting import export

    print(json.dumps(export(config, args.format, args.precision, args.max_loss)))
