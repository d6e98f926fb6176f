"""Trainers inside a trial of `optimize`: each saves in a folder of its own, and a retry resumes from there."""

import gc
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from accelerate.utils.memory import clear_device_cache
from transformers import ProgressCallback, Trainer, TrainingArguments

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.search.worker.active_trial import ActiveTrial
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.checkpoint import checkpoints
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.train_data import is_presharded, is_ray_shard
from hf_ddp_ext.tuning.checks.trial_checks import TrialChecks
from hf_ddp_ext.tuning.rungs import Rungs


@dataclass
class TrialTrainers:
    """The trainers that one trial has used so far."""

    folders: "weakref.WeakKeyDictionary[Trainer, str]" = field(default_factory=weakref.WeakKeyDictionary)
    trained: set[str] = field(default_factory=set)
    """The folders in which a trainer has trained."""
    reserved: str | None = None
    """The folder that `reserve` gave out. A trainer that is set to save inside it or beside it stays there."""
    roots: dict[str, str] = field(default_factory=dict)
    """For each folder given out, the `output_dir` that the user had set."""
    current: "weakref.ref[Trainer] | None" = None
    """The one that is training."""
    steps_before: int = 0
    """The steps of earlier trainers that reported to the pruner, so that the next one goes on counting."""
    is_one_trainer: bool = False
    """The trial is one of `hyperparameter_search`, which arranges all this itself."""
    scheduled: str | None = None
    """The folder of the one training that the scheduler judges."""
    checks: TrialChecks | None = None
    resumed: set[str] = field(default_factory=set)
    """The checkpoints from which the trial goes on after a pause or an interruption."""
    rungs: Rungs | None = None
    """They are left here in on_train_begin, for the training loop to take."""


_by_trial: "weakref.WeakKeyDictionary[ActiveTrial, TrialTrainers]" = weakref.WeakKeyDictionary()


def of(active: ActiveTrial) -> TrialTrainers:
    return _by_trial.setdefault(active, TrialTrainers())


def is_in_an_objective() -> bool:
    """Tell whether every trainer that is used now is part of a trial."""
    active = active_trial.current()
    return active is not None and not of(active).is_one_trainer


def checks() -> TrialChecks | None:
    active = active_trial.current()
    return of(active).checks if active else None


def training_begins() -> None:
    if own := checks():
        own.training_begins()


def take_rungs() -> Rungs | None:
    rungs = None
    if active := active_trial.current():
        rungs, of(active).rungs = of(active).rungs, None
    return rungs


def root_of(args: TrainingArguments) -> str:
    """Return the `output_dir` that the user set, although it now names a trainer's folder."""
    active = active_trial.current()
    return of(active).roots.get(args.output_dir, args.output_dir) if active else args.output_dir


def reserve(active: ActiveTrial, root: str) -> str:
    """Collective: return the first trainer's folder before there is a trainer, for a script that writes there too."""
    trainers = of(active)
    trainers.reserved = _next_folder(active, root)
    return trainers.reserved


def _next_folder(active: ActiveTrial, root: str) -> str:
    trainers = of(active)
    if not trainers.roots:
        active.cleanup.callback(_free_memory, trainers)
    run = active.folder(root, f"run-{active.trial.number}", records_root=True)
    folder = os.path.join(root, run, f"trainer-{len(trainers.roots)}")
    trainers.roots[folder] = root
    return folder


def enter(trainer: Trainer, anew: bool = False) -> None:
    """Collective: give a trainer a folder, numbered in the order in which the objective first uses its trainers."""
    active = active_trial.current()
    if active is None or (trainers := of(active)).is_one_trainer:
        return
    if trainers.checks is None:
        trainers.checks = TrialChecks(active)
        active.cleanup.callback(setattr, trainers, "checks", None)  # it refers to the trial, which is its key
        trainers.checks.meet(trainer)
    if anew or trainer not in trainers.folders:
        args, root = trainer.args, root_of(trainer.args)
        own = Path(args.output_dir).absolute()
        if trainers.reserved and not anew and Path(trainers.reserved).parent in own.parents:
            trainers.folders[trainer] = args.output_dir
            root = trainers.roots[args.output_dir] = trainers.roots[trainers.reserved]
        else:
            trainers.folders[trainer] = _next_folder(active, root)
        active.cleanup.callback(setattr, args, "output_dir", root)  # the arguments may outlive the trial
        if active.job.group.size < active.job.size and args.save_on_each_node:
            active.cleanup.callback(setattr, args, "save_on_each_node", True)
            args.save_on_each_node = False  # a group need not have a local rank 0
    point_at_folder(trainer)


def point_at_folder(trainer: Trainer) -> None:
    """Several trainers may share one object of arguments."""
    if (active := active_trial.current()) and trainer in of(active).folders:
        trainer.args.output_dir = of(active).folders[trainer]


@contextmanager
def training(trainer: Trainer, resume: str | Path | bool | None) -> Iterator[str | Path | bool | None]:
    """Surround train(). Yield what it should resume from."""
    active = active_trial.current()
    if active is None or (trainers := of(active)).is_one_trainer:
        yield resume
        return
    if active.job.group.size < active.job.size and is_presharded(trainer):
        _check_shards(trainer, active)
    # A second train() gets another folder, unless it asks to go on from the first one's checkpoints.
    enter(trainer, anew=trainers.folders.get(trainer) in trainers.trained and resume is not True)
    trainers.trained.add(trainers.folders[trainer])
    trainers.current = weakref.ref(trainer)
    if active.order.folders:
        # Scripts name the last checkpoint in their folder, which may be a damaged one of an earlier try.
        is_own = isinstance(resume, str | Path) and Path(resume).parent == Path(trainer.args.output_dir)
        resume = earlier_checkpoint(active, [trainer.args.output_dir]) or (None if is_own else resume)
    assert trainers.checks is not None
    try:
        with trainers.checks.training(trainer):
            yield resume
    except Exception:
        active.cleanup.callback(close_loggers, trainer)
        raise


def _check_shards(trainer: Trainer, active: ActiveTrial) -> None:
    """Data that was sharded over the whole job would leave each parallel trial with a part of it."""
    size, dataset = active.job.group.size, trainer.train_dataset
    remedy = "Shard it inside the objective, by torch.distributed's rank and world size, or leave ranks_per_trial out."
    if is_ray_shard(dataset) or loaders.ranks_split_over(dataset) not in (None, size):
        raise SearchRefused(f"The training data is not sharded over the {size} rank(s) of this trial. {remedy}")


def quiet_in_a_trial(trainer: Trainer) -> AbstractContextManager[None]:
    return without_progress_bars(trainer) if active_trial.current() else nullcontext()


@contextmanager
def without_progress_bars(trainer: Trainer) -> Iterator[None]:
    """Take a trainer's own bars away for a while. A search has one bar, for all of its trials."""
    callbacks = trainer.callback_handler.callbacks
    bars = [(index, callback) for index, callback in enumerate(callbacks) if isinstance(callback, ProgressCallback)]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ProgressCallback)]
    try:
        yield
    finally:
        for index, callback in bars:
            callbacks.insert(index, callback)


def earlier_checkpoint(active: ActiveTrial, folders: list[str]) -> str | None:
    """Collective: return the checkpoint that this trial had got to before a pause or an interruption."""

    def is_usable(checkpoint: Path) -> bool:
        # Without the optimizer, as after save_only_model, going on would not give the same weights.
        has_optimizer = any(checkpoint.glob("optimizer*")) or any(checkpoint.glob("global_step*"))
        return has_optimizer and checkpoints.stamp(checkpoint) not in active.order.strangers

    leg = active.order.leg
    paused = [str(active.paused_folder(folder, leg.kept)) for folder in folders] if leg and leg.kept is not None else []
    checkpoint = checkpoints.latest(active.job.group, folders + paused, is_usable)
    if checkpoint:
        of(active).resumed.add(checkpoint)
    if checkpoint and active.is_leader and not (leg and leg.rung):
        logger.info(f"Trial {active.trial.number} goes on from {checkpoint}.")
    return checkpoint


def close_loggers(trainer: Trainer) -> None:
    """Call on_train_end after a trial that was pruned or failed, so that each logger finishes its run."""
    handler = trainer.callback_handler
    with Patcher() as patcher:
        for callback in list(handler.callbacks):
            patcher.set(handler, "callbacks", [callback])
            try:
                type(handler).call_event(handler, "on_train_end", trainer.args, trainer.state, trainer.control)
            except Exception as error:
                logger.warning(f"{type(callback).__name__}.on_train_end failed after a trial had ended: {error!r}")


def _free_memory(trainers: TrialTrainers) -> None:
    """Collect garbage only if a cycle keeps a trainer alive: with transformers loaded it takes 0.2 s."""
    internals.forget_loaders()
    if len(trainers.folders):
        gc.collect()
    clear_device_cache()


def free_model(trainer: Trainer, group: Group) -> None:
    """Drop a trainer's model, and collect garbage only if a cycle keeps some of it alive."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    parameter = None if trainer.model is None else next(trainer.model.parameters(), None)
    watched = [weakref.ref(each) for each in (trainer.model, optimizer, parameter) if each is not None]
    del optimizer, parameter
    strategies.choose(trainer, group).release_model()
    if any(reference() is not None for reference in watched):
        gc.collect()
    clear_device_cache()
