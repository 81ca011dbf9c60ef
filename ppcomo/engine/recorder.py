"""Everything that a run writes. With several processes, the first alone does."""

import json
import uuid
from contextlib import ExitStack

import yaml

from ppcomo.backends import Backend
from ppcomo.config import Config
from ppcomo.engine.code import network_code
from ppcomo.engine.inputs import TrainingInputs
from ppcomo.engine.meter import Diverged
from ppcomo.engine.progress import Progress
from ppcomo.engine.reporting import VisualDLWriter
from ppcomo.engine.resuming import checkpoint_to_resume
from ppcomo.engine.run_folder import RunFolder
from ppcomo.models.loading import first_not_finite
from ppcomo.utils.distributed import ProcessGroup
from ppcomo.utils.files import write_text
from ppcomo.utils.logs import logging_to
from ppcomo.weights.checkpoint import Checkpoint
from ppcomo.weights.record import Record, network_of


class Recorder:
    def __init__(self, config: Config, group: ProcessGroup, stack: ExitStack) -> None:
        """What it opens stays open until `stack` closes."""
        self._config, self._group, self._stack = config, group, stack
        self._folder = RunFolder(config.output_dir, config.Global.keep_checkpoints)

    def open(self) -> Checkpoint | None:
        """Take the folder, and find the checkpoint to carry on from."""
        self._stack.enter_context(self._folder.owned())
        checkpoint = checkpoint_to_resume(self._config, self._folder)
        self._stack.enter_context(logging_to(self._folder.path / "train.log"))
        return checkpoint

    def begin(self, inputs: TrainingInputs, progress: Progress) -> None:
        self._inputs, self._code = inputs, network_code(inputs.config)
        if self._group.is_main:
            text = yaml.safe_dump(progress.config, sort_keys=False, allow_unicode=True)
            write_text(self._folder.path / "config.yaml", text)
            self._curves = VisualDLWriter(
                self._folder.path / "vdl", wanted=self._config.Global.use_visualdl
            )
            self._curves.draw(progress.history)

    def save(self, names: list[str], backend: Backend, progress: Progress) -> None:
        if not self._group.is_main:
            return
        weights, state = backend.snapshot()
        if key := first_not_finite(weights):
            raise Diverged(f"{key} turned NaN or infinite")
        record = Record(
            network=network_of(backend.model),
            class_names=self._inputs.class_names,
            class_num=self._inputs.config.Arch.class_num,
            preprocessing=self._inputs.config.preprocessing(),
            code=self._code,
            trained_on=progress.pictures[0],
            checkpoint=uuid.uuid4().hex,
        )
        metrics = "".join(json.dumps(line) + "\n" for line in progress.history)
        # The curves go first: a resumed run redraws them, but a finished one does nothing.
        self._curves.draw(progress.history)
        checkpoint = Checkpoint(weights, state, progress.to_dict(), record)
        self._folder.save(checkpoint, names, {"metrics.jsonl": metrics})

    def wait(self, *, block: bool = True) -> None:
        self._folder.wait(block=block)
