"""Show the layers, parameters and GFLOPs of networks; of a single one, block by block."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from ppcomo.cli.arguments import add_overrides
from ppcomo.utils.tables import markdown_table

if TYPE_CHECKING:
    from ppcomo.models.complexity import Cost

COLUMNS = ["layers", "parameters", "GFLOPs"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", metavar="MODEL", help="names, or patterns: 'VGG*'")
    parser.add_argument("--image-size", type=int, default=32, help="default: 32, as in the paper")
    parser.add_argument("--class-num", type=int, default=100, help="default: 100")
    add_overrides(parser, example="Arch.splits=4")


def run(args: Namespace) -> None:
    from ppcomo.config.layers import parse_override
    from ppcomo.models import build_model, list_models
    from ppcomo.models.complexity import network_cost

    names = [name for pattern in args.models or ["*"] for name in list_models(pattern) or [pattern]]
    options = {"class_num": args.class_num, "image_size": args.image_size}
    options |= {k.removeprefix("Arch."): v for k, v in map(parse_override, args.overrides)}
    size = options["image_size"]
    rows = [[name, *_cells(network_cost(name, (size, size), options))] for name in names]
    if len(names) == 1:
        print(_blocks(build_model(names[0], **options), size), end="\n\n")
    print(markdown_table(["model", *COLUMNS], rows))
    print("\n{image_size} x {image_size} pixels, {class_num} classes".format(**options))


def _cells(cost: "Cost | None") -> list[object]:
    if cost is None:
        return ["-"] * len(COLUMNS)
    return [cost.layers, f"{cost.parameters:,}", f"{cost.flops / 1e9:.3f}"]


def _blocks(model: Any, image_size: int) -> str:
    from ppcomo.arch import como_layers
    from ppcomo.models.complexity import measure

    rows, como, costs = [], como_layers(model), measure(model, image_size)
    for name, layer in model.named_sublayers():
        if name in costs and (name.count(".") == 1 or name in como):
            kind = f"COMO x {como[name][0]}" if name in como else type(layer).__name__
            output = " x ".join(map(str, costs[name].output))
            indent = "  " * (name.count(".") > 1)
            rows.append([indent + name, kind, output, *_cells(costs[name])])
    return markdown_table(["part", "kind", "output", *COLUMNS], rows, left=2)
