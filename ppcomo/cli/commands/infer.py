"""Classify images with trained weights or an export, printing a JSON line for each."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ppcomo.cli.arguments import add_overrides, config_from


def add_arguments(parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-c", "--config", help="with the weights in Global.pretrained_model")
    source.add_argument("--export", type=Path, metavar="FOLDER", help="made by export_model")
    add_overrides(parser, example="Infer.PostProcess.topk=1")
    parser.add_argument(
        "images",
        nargs="*",
        help="files, folders, or .txt files that list images; by default Infer.infer_imgs",
    )


def run(args: Namespace) -> None:
    from ppcomo.deploy.inference import infer, infer_settings

    if args.export:
        infer(args.export, infer_settings(args.overrides), args.images)
    else:
        config = config_from(args)
        infer(config, config.Infer, args.images)
