"""Writing a Paddle Inference model, as PaddleClas does: a free batch size, the softmax inside."""

from pathlib import Path

import paddle
from paddle import nn

from ppcomo.errors import UserError


def write_paddle(model: nn.Layer, image_shape: tuple[int, ...], folder: Path) -> list[Path]:
    """Returns the graph's file and the weights'."""
    network = nn.Sequential(model, nn.Softmax())
    network.eval()
    images = paddle.static.InputSpec([None, *image_shape], "float32", "x")
    try:
        static = paddle.jit.to_static(network, input_spec=[images], full_graph=True)
        paddle.jit.save(static, str(folder / "inference"))
    except OSError:
        raise
    except Exception as error:  # Tracing runs the model's own code, which can raise anything.
        raise UserError(f"Paddle cannot make a static graph of the model: {error}") from None
    (folder / "inference.pdiparams.info").unlink(missing_ok=True)  # A pickle, for training only.
    return sorted(folder.glob("inference.*"), key=lambda path: path.suffix == ".pdiparams")
