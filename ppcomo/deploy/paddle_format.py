"""Writing a Paddle Inference model, as PaddleClas does: a free batch size, the softmax inside."""

import filecmp
import inspect
import logging
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import paddle
from paddle import nn

from ppcomo.graph.old_operators import old_operators
from ppcomo.graph.tracing import BATCH_SIZE_TEST, noise, trace
from ppcomo.utils.errors import UserError

log = logging.getLogger(__name__)
_failures: list[Exception] = []
"""These keep their programs alive. Paddle would give one's weights to the next with its `id`."""


def write_paddle(model: nn.Layer, image_shape: tuple[int, ...], folder: Path) -> list[Path]:
    """Returns the graph's file and the weights'."""
    network = nn.Sequential(model, nn.Softmax())
    network.eval()
    if skipped := _skip_unconvertible_methods(model):  # To those, the batch size is -1.
        for operation, call in trace(
            model, noise((2, *image_shape)), any_batch_size=True
        ).unknowns():
            if operation == BATCH_SIZE_TEST and call and type(call.layer) in skipped:
                raise UserError(
                    f"{type(call.layer).__name__} tests the batch size in a lambda or a closure, "
                    "which Paddle cannot export. Write it as an ordinary method."
                )
    images = paddle.static.InputSpec([None, *image_shape], "float32", "x")
    try:
        static = paddle.jit.to_static(network, input_spec=[images], full_graph=True)
        paddle.jit.save(static, str(folder / "inference"))
    except OSError:
        raise
    except Exception as error:  # Tracing runs the model's own code, which can raise anything.
        _failures.append(error)
        raise UserError(f"Paddle cannot make a static graph of the model: {error}") from None
    (folder / "inference.pdiparams.info").unlink(missing_ok=True)  # A pickle, for training only.
    if (graph := folder / "inference.pdmodel").exists():
        _remove_call_stacks(graph)
    return sorted(folder.glob("inference.*"), key=lambda path: path.suffix == ".pdiparams")


def add_paddle2_graph(model: nn.Layer, image_shape: tuple[int, ...], folder: Path) -> None:
    """Put `inference.pdmodel` beside Paddle 3's `inference.json`, for the same weights file.

    Paddle 2 needs it, and so does PaddleClas 2.6, whose predictor fails on any `inference.json`.
    """
    if (folder / "inference.pdmodel").exists():
        return
    with (
        TemporaryDirectory(dir=folder) as scratch,
        paddle.pir_utils.DygraphOldIrGuard(),
        old_operators(),
        suppress(UserError),
    ):
        graph, weights = write_paddle(model, image_shape, Path(scratch))
        if filecmp.cmp(weights, folder / weights.name, shallow=False):
            graph.replace(folder / graph.name)
            return
    log.warning("Paddle cannot write this model as inference.pdmodel, so it will need Paddle 3")


def _skip_unconvertible_methods(model: nn.Layer) -> set[type]:
    """Paddle rewrites each method's source, which fails for a lambda, and in 2.6 for a closure.

    Both are common as an assigned `forward`, and can be traced as they are. Returns their classes.
    """
    skipped = set()
    for kind in {type(layer) for layer in model.sublayers(include_self=True)}:
        methods = (it for _, it in inspect.getmembers(kind, inspect.isfunction))
        for method in (it for it in methods if not hasattr(it, "__wrapped__")):
            closure = set(method.__code__.co_freevars) - {"__class__"}
            if method.__name__ == "<lambda>" or (closure and paddle.__version__.startswith("2.")):
                paddle.jit.not_to_static(method)
                skipped.add(kind)
    return skipped


def _remove_call_stacks(graph: Path) -> None:
    """Paddle notes for each operator the Python lines that made it, with the user's paths."""
    program = paddle.base.core.ProgramDesc(graph.read_bytes())
    for block in map(program.block, range(program.num_blocks())):
        for operator in map(block.op, range(block.op_size())):
            operator.remove_attr("op_callstack")
    graph.write_bytes(program.serialize_to_string())
