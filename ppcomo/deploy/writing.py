"""Writing an exported folder from a Paddle model."""

import copy
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from paddle import nn

from ppcomo.arch.folding import fold_batch_norms
from ppcomo.deploy.manifest import MANIFEST, Manifest, digest
from ppcomo.deploy.paddle_format import add_paddle2_graph, write_paddle
from ppcomo.utils.files import write_text


def write_model(model: nn.Layer, manifest: Manifest, folder: Path) -> None:
    """Write a folded fp32 copy of the model into an empty folder."""
    folded = copy.deepcopy(model)
    folded.eval()
    fold_batch_norms(folded)
    if manifest.format == "paddle":
        write_paddle(folded, manifest.image_shape, folder)
        add_paddle2_graph(folded, manifest.image_shape, folder)
    else:
        from ppcomo.deploy.onnx_format import to_onnx

        graph = to_onnx(folded, manifest.image_shape, manifest.class_num)
        (folder / "inference.onnx").write_bytes(graph.SerializeToString())
    _describe(manifest.model_copy(update={"precision": "fp32"}), folder)


def reduce_precision(manifest: Manifest, folder: Path, calibration: Iterable[np.ndarray]) -> None:
    """Bring the fp32 export in `folder` to the manifest's precision.

    bf16 is a note for the runtime, so that those files also serve a processor without it.
    """
    if manifest.precision == "int8":
        from ppcomo.deploy.quantisation import quantise

        quantise(folder / "inference.onnx", calibration)
    _describe(manifest, folder)


def _describe(manifest: Manifest, folder: Path) -> None:
    files = {path.name: digest(path) for path in sorted(folder.glob("inference.*"))}
    text = manifest.model_copy(update={"files": files}).model_dump_json(indent=2)
    write_text(folder / MANIFEST, text + "\n")
