"""Show the layers, parameters and GFLOPs of networks; of a single one, block by block."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ppcomo.cli.arguments import add_overrides
from ppcomo.tables import markdown_table

if TYPE_CHECKING:
    from ppcomo.arch.complexity import Cost

COLUMNS = ["layers", "parameters", "GFLOPs"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="names, or patterns: 'VGG*'")
    parser.add_argument("--image-size", type=int, default=32, help="default: 32, as in the paper")
    parser.add_argument("--class-num", type=int, default=100, help="default: 100")
    add_overrides(parser, example="Arch.splits=4")


def run(args: Namespace) -> None:
    from ppcomo.config.layers import parse_override
    from ppcomo.frameworks import require
    from ppcomo.models import MODELS, build_model, list_models

    names = [name for pattern in args.models or ["*"] for name in list_models(pattern) or [pattern]]
    for name in names:
        MODELS[name]
    options = {"class_num": args.class_num, "image_size": args.image_size}
    options |= {k.removeprefix("Arch."): v for k, v in map(parse_override, args.overrides)}
    require("paddle")
    from ppcomo.arch.complexity import measure

    rows = []
    for name in names:
        model = build_model(name, **options)
        costs = measure(model, options["image_size"])
        rows.append([name, *_cells(costs[""])])
    if len(names) == 1:
        print(_blocks(model, costs), end="\n\n")
    print(markdown_table(["model", *COLUMNS], rows))
    print("\n{image_size} x {image_size} pixels, {class_num} classes".format(**options))


def _cells(cost: "Cost") -> list[object]:
    return [cost.layers, f"{cost.parameters:,}", f"{cost.flops / 1e9:.3f}"]


def _blocks(model: Any, costs: dict[str, "Cost"]) -> str:
    from ppcomo.arch import como_layers

    rows, como = [], como_layers(model)
    for name, layer in model.named_sublayers():
        if name in costs and (name.count(".") == 1 or name in como):
            kind = f"COMO x {como[name][0]}" if name in como else type(layer).__name__
            output = " x ".join(map(str, costs[name].output))
            indent = "  " * (name.count(".") > 1)
            rows.append([indent + name, kind, output, *_cells(costs[name])])
    return markdown_table(["part", "kind", "output", *COLUMNS], rows, left=2)
