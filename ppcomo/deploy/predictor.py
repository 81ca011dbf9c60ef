"""Serving an exported folder."""

import os
import threading
from pathlib import Path

import numpy as np

from ppcomo.deploy.classifier import Classifier
from ppcomo.deploy.folder import Export
from ppcomo.deploy.runtimes import load_runtime
from ppcomo.process import thread_count
from ppcomo.utils.errors import UserError


class Predictor(Classifier):
    """An export, loaded into the runtime that suits it. Several threads may call one predictor.

    It computes on the CPU with `threads` threads: by default `OMP_NUM_THREADS`, else one a core.
    """

    def __init__(self, folder: str | os.PathLike[str], *, threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise UserError(f"threads should be at least 1, not {threads}")
        export = Export.open(Path(folder).expanduser())
        self.manifest = it = export.manifest
        self._runtime = load_runtime(export.models, it.precision, threads or thread_count())
        self.precision = self._runtime.precision
        # A call uses all the threads, so callers lose nothing by taking turns.
        self._turn = threading.Lock()
        super().__init__(
            self._in_turn,
            it.transforms,
            it.image_shape,
            it.class_num,
            it.class_names,
            it.pixel_levels,
        )

    def describe(self) -> str:
        """The runtime, the precision and the threads in use."""
        return self._runtime.describe()

    def _in_turn(self, batch: np.ndarray) -> np.ndarray:
        with self._turn:
            return self._runtime(batch)
