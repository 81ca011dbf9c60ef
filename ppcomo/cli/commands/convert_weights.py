"""Convert weights among .pdparams, .pt, .pth and .safetensors, checking both frameworks agree."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ppcomo.cli.arguments import add_config, config_from
from ppcomo.utils.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "source", type=Path, help="ours, or a ResNet of torchvision, timm or PaddleClas"
    )
    parser.add_argument("target", type=Path, help="its suffix picks the format")


def run(args: Namespace) -> None:
    config = config_from(args)
    if args.target.with_suffix(".pdstates").exists() and args.target.suffix == ".pdparams":
        raise UserError(f"{args.target} is part of a run's checkpoint; choose another name")
    from ppcomo.engine.conversion import convert

    difference = convert(config, args.source, args.target)
    if difference is None:
        print(f"Wrote {args.target}. Only one framework could run it, so none were compared.")
    else:
        print(
            f"Wrote {args.target}. The largest difference between Paddle's and PyTorch's logits "
            f"is {difference:.1e}, relative to the largest logit."
        )
