"""Find the concepts that a network's units detect, or draw its activation maps.

Name one network with -c and its weights, or any number of runs by their folders. The tables and
the page go under dissection/ in each run's folder.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ppcomo.cli.arguments import add_overrides, config_from, positive
from ppcomo.utils.errors import UserError
from ppcomo.utils.tables import markdown_table

if TYPE_CHECKING:
    from ppcomo.config import Config
    from ppcomo.dissect.broden import Broden
    from ppcomo.dissect.images import Images
    from ppcomo.dissect.probe import Target

COMPARISON_FOLDER = Path("output/dissection")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN", help="a run's folder, or RUN/latest"
    )
    parser.add_argument("-c", "--config", help="instead of runs: a YAML file, or a shipped config")
    add_overrides(parser, example="Global.pretrained_model=RUN/best_model")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--concepts", type=Path, metavar="DIR", help="a set in Broden's layout")
    source.add_argument(
        "--images", nargs="+", metavar="PATH", help="draw maps of these files, folders or lists"
    )
    source.add_argument(
        "--eval-images", action="store_true", help="draw maps of the evaluation data"
    )
    source.add_argument("--list-layers", action="store_true", help="only list the layers")
    parser.add_argument("--layer", help="such as stage3; by default the last convolutional one")
    parser.add_argument("--size", type=positive, help="in pixels; by default Global.image_shape")
    parser.add_argument("--show", type=positive, help="the units or images on the page (48)")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help=f"write everything here; by default a comparison goes to {COMPARISON_FOLDER}",
    )


def run(args: Namespace) -> None:
    targets = _targets(args)
    from ppcomo.dissect.comparison import compare
    from ppcomo.dissect.dissection import SHOWN, dissect

    if args.list_layers:
        print("\n\n".join(map(_layer_table, targets)))
        return
    source = _source(args, targets[0].config)
    folder = (args.output or COMPARISON_FOLDER).expanduser()
    if len(targets) > 1:
        folder.mkdir(parents=True, exist_ok=True)
    results = dissect(targets, source, args.show or SHOWN)
    if len(targets) > 1:
        compare({f"On {results[0].images.name}": results}, folder, "Networks side by side")
    for result in results:
        print(json.dumps(result.summary()))


def _targets(args: Namespace) -> "list[Target]":
    if bool(args.config) == bool(args.runs):
        raise UserError("name either a network, with -c CONFIG, or the folders of runs")
    from ppcomo.config.layers import parse_override
    from ppcomo.dissect.probe import Target, config_of_run, with_distinct_labels

    given = dict(map(parse_override, args.overrides))
    if args.runs and "Global.pretrained_model" in given:
        raise UserError("a run brings its own weights; name others as RUN/latest, or use -c")
    configs = [config_of_run(run, args.overrides) for run in args.runs] or [config_from(args)]
    if "Global.output_dir" in given:
        args.output = args.output or configs[0].output_dir / "dissection"
    output = args.output and args.output.expanduser().absolute()
    targets = [Target(config.Arch.name, config, args.layer, args.size) for config in configs]
    return (
        with_distinct_labels(targets, output)
        if args.runs[1:]
        else [replace(targets[0], folder=output)]
    )


def _source(args: Namespace, config: "Config") -> "Broden | Images":
    from ppcomo.dissect.broden import Broden
    from ppcomo.dissect.images import Images

    if args.concepts:
        return Broden.read(args.concepts)
    if args.eval_images:
        return Images.for_evaluation(config)
    if not (args.images or config.Infer.infer_imgs):
        raise UserError("say what to look at: --concepts DIR, --images PATH or --eval-images")
    return Images.at(args.images or [config.Infer.infer_imgs], config)


def _layer_table(target: "Target") -> str:
    probe = target.open()
    rows = [
        [
            it.name + " (chosen)" * (it == probe.layer),
            it.kind,
            it.units,
            "{1} x {0}".format(*it.size),
        ]
        for it in probe.layers
    ]
    return markdown_table([f"layer of {target.label}", "kind", "units", "map"], rows, left=2)
