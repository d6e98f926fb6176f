"""The model that the trainer holds after a search."""

import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
from transformers import set_seed
from transformers.trainer_utils import default_hp_space_optuna

from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.lockstep import checkpoints
from hf_ddp_ext.log import logger
from hf_ddp_ext.search import optuna_internals as internals
from hf_ddp_ext.search import values
from hf_ddp_ext.search.ledger import record_of
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.watch.job import Job


def build_fresh(trainer: Any) -> None:
    """A model as the trainer had before the search."""
    set_seed(trainer.args.seed)
    inside.adopt_model(trainer, trainer.call_model_init(None))


def load(trainer: Any, job: Job, options: Options, study: optuna.Study, best: optuna.trial.FrozenTrial) -> bool:
    """Collective: build the best trial's model on all ranks, with the weights from whichever rank has them."""
    job.position.mark("loading the best model")
    folder, host, rank = record_of(best).get("best") or ("", None, None)
    path = os.path.join(trainer.args.output_dir, folder)
    has_it = bool(folder) and checkpoints.step_of(path) is not None
    # Another host may have a folder of the same name from an earlier search.
    claims = job.group.exchange(
        "the best checkpoint", has_it and 1 + 2 * (host == socket.gethostname()) + (rank == job.rank)
    )
    if (sharded := inside.why_not_plain(trainer)) or not any(claims):
        if job.rank == 0:
            why = f"cannot be loaded under {sharded}" if any(claims) else "is on no rank's disk"
            logger.warning(
                f"The checkpoint of the best trial, {best.number}, {why}: {path}. trainer.model is untrained."
            )
        return False
    trial: Any = optuna.trial.FixedTrial(best.params, best.number)
    # The study as this trial first saw it, for code that looks for repeats or stops the search.
    earlier = study.get_trials(deepcopy=False)[: best.number]
    trial.study = internals.copy_in_memory(study.study_name, study.directions, earlier, study.user_attrs)
    trial.study.stop = tuple
    for key, value in best.user_attrs.items():
        trial.set_user_attr(key, value)
    with values.applied(trainer, (options.hp_space or default_hp_space_optuna)(trial)):
        set_seed(trainer.args.seed)
        inside.adopt_model(trainer, trainer.call_model_init(trial))
    source = claims.index(max(claims))
    if job.group.rank == source:
        inside.load_weights(trainer, path)
    checkpoints.share_weights(job.group, trainer.model, source)
    trainer.state.best_model_checkpoint = path
    return True


def remove_checkpoints(output_dir: str, folders: list[str]) -> None:
    """Only checkpoints, and only inside `output_dir`, whatever names the study holds."""
    root = Path(output_dir).resolve()
    for folder in ((root / name).resolve() for name in folders):
        if root in folder.parents:
            for checkpoint in [*folder.glob("checkpoint-*"), *folder.glob(".partial-checkpoint*")]:
                shutil.rmtree(checkpoint, ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
