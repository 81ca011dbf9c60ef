"""Whether a command continues a saved run, and from which checkpoint."""

import logging
from collections.abc import Iterator
from typing import Any

from ppcomo.config import Config
from ppcomo.engine.inputs import TrainingInputs
from ppcomo.engine.run_folder import RunFolder
from ppcomo.errors import UserError
from ppcomo.settings import validate
from ppcomo.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

FREE_SETTINGS = (
    *("Global.output_dir", "Global.save_inference_dir", "Global.checkpoints", "Global.device"),
    *("Global.save_interval", "Global.keep_checkpoints", "Global.print_batch_step"),
    *("Global.use_visualdl", "Global.to_static", "Global.tuned_kernels"),
    *("Global.eval_interval", "Global.early_stop_patience", "Infer."),
    *("DataLoader.Train.loader.", "DataLoader.Eval.loader.", "DataLoader.Eval.sampler."),
)
"""What may change while a run goes on, because the weights that it learns don't depend on it."""
DATA_PLACES = (".data_dir", ".image_root", ".cls_label_path", ".data_file")


def checkpoint_to_resume(config: Config, folder: RunFolder) -> Checkpoint | None:
    own, named = folder.newest(), config.Global.checkpoints
    if named is None or (own and own.progress["config"]["Global"]["checkpoints"] == str(named)):
        return own
    checkpoint = Checkpoint.read(named)
    if own is None:
        checkpoint.progress["metric"] = None  # That score's best_model stayed in the other folder.
    elif own.record.checkpoint != checkpoint.record.checkpoint:
        raise UserError(
            f"{folder.path} holds a run that resuming from {named} would overwrite. Choose another "
            "Global.output_dir, or leave Global.checkpoints out to carry on from `latest`."
        )
    return checkpoint


def check_same_run(checkpoint: Checkpoint, inputs: TrainingInputs) -> None:
    """Refuse a config or data that would make the checkpoint's run another run."""
    config = inputs.config
    saved = validate(Config, checkpoint.progress["config"], "the checkpoint's config")
    same_data = checkpoint.progress["data"] == inputs.fingerprints()
    differences = [
        f"{key} was {before}, and is now {now}"
        for key, before, now in _differences(saved.to_tree(), config.to_tree())
        if not key.startswith(FREE_SETTINGS)
        and not (same_data and key.endswith(DATA_PLACES))
        and not (key == "Global.epochs" and now > before)
        and not (key == "Global.pretrained_model" and now is None)
    ]
    if checkpoint.record.class_names != inputs.class_names:
        differences.append("the data has other classes")
    if (processes := checkpoint.progress["processes"]) != inputs.team.size:
        differences.append(
            f"the number of processes was {processes}, and is now {inputs.team.size}"
        )
    if differences:
        place = config.Global.checkpoints or config.output_dir
        advice = "To start a new run, choose another Global.output_dir."
        lines = "".join(f"\n  {line}" for line in differences[:8])
        raise UserError(f"{place} holds a run with other settings:{lines}\n{advice}")
    if not same_data:
        log.warning("Images were added, removed or relabelled since the run was saved")
    if config.Global.epochs > saved.Global.epochs:
        _explain_longer_run(saved, config, checkpoint.progress["epoch"])


def _explain_longer_run(saved: Config, config: Config, done: int) -> None:
    assert config.Optimizer is not None
    schedule, before, now = config.Optimizer.lr, saved.Global.epochs, config.Global.epochs
    fine = 1000  # Steps an epoch: enough to read the rate off the curve.
    log.warning(
        "Global.epochs rises from %d to %d. The %s schedule is now that of a %d-epoch run: "
        "the rate had reached %.3g, and epoch %d starts at %.3g.",
        *(before, now, schedule.name, now),
        schedule.rate(max(done * fine - 1, 0), fine, before),
        done + 1,
        schedule.rate(done * fine, fine, now),
    )


def _differences(before: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        yield key, before, now
