"""Whether a command continues a saved run, and from which checkpoint."""

import logging
from collections.abc import Iterator
from typing import Any

from ppcomo.config import Config, stored_config
from ppcomo.data.classes import OtherClasses
from ppcomo.data.identity import Inventory
from ppcomo.engine import format_1
from ppcomo.engine.code import changed_files, code_of
from ppcomo.engine.inputs import Fingerprints, TrainingInputs
from ppcomo.engine.run_folder import RunFolder
from ppcomo.utils.distributed import ProcessGroup
from ppcomo.utils.errors import UserError
from ppcomo.weights.checkpoint import Checkpoint, progress_beside
from ppcomo.weights.formats import read_weights

log = logging.getLogger(__name__)

FREE_SETTINGS = (
    *("Global.output_dir", "Global.save_inference_dir", "Global.checkpoints", "Global.device"),
    *("Global.save_interval", "Global.keep_checkpoints", "Global.print_batch_step"),
    *("Global.use_visualdl", "Global.to_static", "Global.tuned_kernels", "Global.transforms"),
    "AMP.use_promote",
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


def inputs_to_train_on(
    config: Config, group: ProcessGroup, checkpoint: Checkpoint | None
) -> TrainingInputs:
    """The data as the checkpoint's run knows it. What would make that another run is refused."""
    if checkpoint is None:
        return _inputs_of_new_run(config.settled(), group)
    saved, progress = stored_config(checkpoint.progress["config"]), checkpoint.progress
    config = config.settled(saved)
    config = config.updated({"Arch.class_num": config.Arch.class_num or saved.Arch.class_num})
    changes = _changed_settings(saved, config)
    moves = [line for key, line in changes.items() if key.endswith(DATA_PLACES)]
    differences = [line for line in changes.values() if line not in moves]
    if progress["processes"] != group.world_size:
        differences.append(
            f"the number of processes was {progress['processes']}, and is now {group.world_size}"
        )
    if "code" in progress and (changed := changed_files(progress["code"], code_of(config))):
        differences.append(f"the code in {', '.join(changed)} is not what it was")
    _refuse(differences and differences + moves, config)

    folder = config.Global.checkpoints.parent if config.Global.checkpoints else config.output_dir
    past = format_1.inventory(progress, config, checkpoint.record.class_names, folder)
    try:
        inputs = TrainingInputs.of(config, group, past, checkpoint.record)
    except OtherClasses as error:
        _refuse([f"the data has other classes: {error}", *moves], config)
    _check_same_data(inputs, past, progress, moves)
    if config.Global.epochs > saved.Global.epochs:
        _explain_longer_run(saved, config, progress["epoch"])
    return inputs


def _inputs_of_new_run(config: Config, group: ProcessGroup) -> TrainingInputs:
    """Weights of another run bring what they were trained on, which can't be held out now."""
    if not config.Global.pretrained_model:
        return TrainingInputs.of(config, group)
    file = read_weights(config.Global.pretrained_model)
    if progress := progress_beside(file):
        no_data = config.updated({"DataLoader": None})  # These images may be quite other ones.
        past = format_1.inventory(progress, no_data, file.record.class_names, file.path.parent)
        seen = Inventory(trained=past.trained, held_out=past.held_out)
        return TrainingInputs.of(config, group, seen)
    inputs = TrainingInputs.of(config, group)
    if (file.record.trained_on or file.record.checkpoint) and len(inputs.splits.inventory.held_out):
        log.warning(
            "Without its .pdstates, can't tell whether %s was trained on the held-out images",
            file.path,
        )
    return inputs


def _changed_settings(saved: Config, config: Config) -> dict[str, str]:
    return {
        key: f"{key} was {before}, and is now {now}"
        for key, before, now in _differences(saved.to_tree(), config.to_tree())
        if not key.startswith(FREE_SETTINGS)
        and not (key == "Global.epochs" and now > before)
        and not (key == "Global.pretrained_model" and now is None)
    }


def _check_same_data(
    inputs: TrainingInputs, past: Inventory, progress: dict[str, Any], moves: list[str]
) -> None:
    config, present = inputs.config, inputs.splits.inventory.identities
    if len(past.identities):
        all_read = any(line["eval_top1"] is not None for line in progress["history"])
        skips = any(split and split.loader.skip_unreadable for _, split in config.DataLoader)
        if count := past.replaced(present, mending=skips or not all_read):
            _refuse([f"{count:,} images are other pictures under the same names", *moves], config)
        if not past.shares_most_with(present):
            _refuse(["most of the images are not those that the run has had", *moves], config)
    # Format 1 scored other splits, so there only the training images tell.
    part = slice(None if "pictures" in progress else 1)
    if not Fingerprints.of(inputs.splits).agree(Fingerprints.stored_in(progress), part):
        _refuse(moves and [*moves, "the images there are not the same"], config)
        log.warning("Since the run was saved, images were added, removed or relabelled")


def _refuse(differences: list[str], config: Config) -> None:
    if differences:
        place = config.Global.checkpoints or config.output_dir
        advice = "To start a new run, choose another Global.output_dir."
        lines = "".join(f"\n  {line}" for line in differences[:8])
        raise UserError(f"{place} holds a run with other settings or data:{lines}\n{advice}")


def _explain_longer_run(saved: Config, config: Config, done: int) -> None:
    schedule, before, now = config.optimizer().lr, saved.Global.epochs, config.Global.epochs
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
