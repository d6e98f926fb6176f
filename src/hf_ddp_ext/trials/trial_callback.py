"""All that a Trainer needs inside a trial, whichever kind of search runs it.

It gets a folder and the job's global batch, goes on from an earlier try, reports its scores, and is pruned or paused.
`TrialCallback` is called through the trainer's session, and not through its list of callbacks, because it must also
surround calls and see exceptions.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from transformers import Trainer, TrainingArguments

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, PrunedTogether
from hf_ddp_ext.trainer.checkpoint import callback_state, checkpoints
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.train_data import is_presharded, is_ray_shard
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trainer.session import Resume, TrainerSession
from hf_ddp_ext.trials.checks import devices
from hf_ddp_ext.trials.checks.trial_checks import TrialChecks
from hf_ddp_ext.trials.checks.unused_fields import RateWatch
from hf_ddp_ext.trials.cleanup import close_loggers, without_progress_bars
from hf_ddp_ext.trials.rungs import Rungs
from hf_ddp_ext.trials.trial_folders import NumberedFolder, TrainerFolder, TrainerFolders


@dataclass
class Scoring:
    """How a training's evaluations are reported to the pruner or the scheduler."""

    score_of: Callable[[Metrics], float | None]
    """It returns None for metrics that lack what it needs."""
    unit: Callable[[int], int | None]
    """Given this training's steps in an epoch, it returns as how many they are reported."""
    may_skip_evaluations: bool = False


@dataclass
class TrialTrainers:
    """What the trainers of one trial share. It keeps none of them alive."""

    active: ActiveTrial
    folders: TrainerFolders
    checks: TrialChecks
    callbacks: list["TrialCallback"] = field(default_factory=list)
    training: "TrialCallback | None" = None
    """That of the trainer that is training now."""
    steps_before: int = 0
    """The steps of the earlier trainings that reported scores, so that the next one goes on counting."""
    scheduled: str | None = None
    """The folder of the one training that the scheduler judges."""

    @classmethod
    def of(cls, active: ActiveTrial) -> "TrialTrainers":
        if not isinstance(active.trainers, cls):
            active.trainers = trainers = cls(active, TrainerFolders(active), TrialChecks(active))
            active.cleanup.callback(trainers._end)
        return active.trainers

    def _end(self) -> None:
        """Collect garbage only if a cycle may keep a trainer alive: with transformers loaded it takes 0.2 s."""
        internals.forget_loaders()
        if any(each.may_hold_memory for each in self.callbacks):
            gc.collect()
        for callback in self.callbacks:
            callback.detach()
        clear_device_cache()


def join_trial(trainer: Trainer) -> None:
    """Make a trainer part of the trial that is running, if there is one. It is not collective."""
    active = active_trial.current()
    if active is not None and TrainerSession.of(trainer).trial is None:
        TrialCallback(trainer, active, NumberedFolder(TrialTrainers.of(active).folders))


def _tensorboard_folder(active: ActiveTrial, args: TrainingArguments, folder: TrainerFolder, wanted: str | None) -> str:
    """Return the same folder after each pause."""
    name, path = folder.for_logs(args, wanted)
    return active.runs.first_of(f"tensorboard {name}", str(path))


class TrialCallback:
    """One trainer's part in one trial."""

    def __init__(self, trainer: Trainer, active: ActiveTrial, folder: TrainerFolder) -> None:
        self._active = active
        self._trainers = TrialTrainers.of(active)
        self._folder = folder
        self._reference = weakref.ref(trainer)
        self._engine_owner: Accelerator | None = None
        self._checkpoint: str | None = None
        self._has_entered = False
        self._loggers_are_open = False
        self._first_step = 0
        self._step_scale = (1, 1)
        self._rates: RateWatch | None = None
        self._rungs: Rungs | None = None
        self.scoring: Scoring | None = None
        """Set it before the end of on_train_begin. It lasts for one training."""
        self._trainers.callbacks.append(self)
        TrainerSession.of(trainer).trial = self

    @property
    def _trainer(self) -> Trainer:
        return self._reference()

    @property
    def cleanup(self) -> ExitStack:
        """The stack that closes when the trial has ended."""
        return self._active.cleanup

    @property
    def root(self) -> str:
        """The `output_dir` that the user set."""
        return self._folder.root(self._trainer.args)

    @property
    def stands_in_for(self) -> int:
        """How many ranks of the whole job each rank stands in for, to keep the job's global batch."""
        return self._active.stands_in_for

    # Calls.

    @contextmanager
    def in_call(self) -> Iterator[None]:
        """Collective: surround each call that all ranks make."""
        trainer = self._trainer
        if not self._has_entered:
            self._trainers.checks.meet(trainer)
            self._has_entered = True
            patcher = self.cleanup.enter_context(Patcher())
            internals.isolate_loggers(
                trainer, patcher, partial(_tensorboard_folder, self._active, trainer.args, self._folder)
            )
            if self._active.job.group.size < self._active.job.size:  # a group need not have a local rank 0
                patcher.set(trainer.args, "save_on_each_node", False)
                if self._active.is_leader:
                    devices.refuse_loading_on_first_rank(trainer)
        self._folder.claim(trainer.args)
        with without_progress_bars(trainer):
            yield

    def before_saving(self) -> None:
        self._folder.point_at(self._trainer.args)

    def before_evaluation(self, data: object) -> None:
        self._trainers.checks.evaluates(self._trainer, data)

    def after_evaluation(self, data: object, metrics: Mapping[str, object] | None) -> None:
        self._trainers.checks.note_metrics(self._trainer, metrics)

    # Training.

    @contextmanager
    def in_training(self, resume: Resume) -> Iterator[Resume]:
        """Collective: surround train(). Yield what it should resume from."""
        trainer = self._trainer
        self._check_shards()
        resume = self._place_to_resume(resume)
        callback_state.restore_at_exit(trainer, self.cleanup)  # or the next trial would inherit their counters
        with Patcher() as patcher:
            patcher.callback(self._end_training)
            patcher.set(self._trainers, "training", self)
            self._rates = rates = RateWatch(trainer, self._active, patcher)
            try:
                yield resume
            except PrunedTogether:
                rates.conclude()
                self._close_loggers(trainer)
                raise
            except BaseException:  # the ranks are not in step, and a callback may need them to be
                self.cleanup.callback(self._close_loggers, trainer)
                raise
            rates.conclude()
        self._trainers.checks.note_metrics(trainer)

    def _end_training(self) -> None:
        self._rates = self._rungs = self.scoring = None
        if self._trainer.is_deepspeed_enabled:
            self._engine_owner = self._trainer.accelerator

    def _check_shards(self) -> None:
        """Data that was sharded over the whole job would leave each parallel trial with a part of it."""
        size = self._active.job.group.size
        dataset = self._trainer.train_dataset
        if self.stands_in_for == 1 or not is_presharded(self._trainer):
            return
        if is_ray_shard(dataset) or loaders.ranks_split_over(dataset) not in (None, size):
            raise SearchRefused(
                f"The training data is not sharded over the {size} rank(s) of this trial. Shard it inside the "
                "objective, by torch.distributed's rank and world size, or leave ranks_per_trial out."
            )

    def _place_to_resume(self, asked: Resume) -> Resume:
        """Collective: prefer the checkpoint that this trial had got to before a pause or an interruption."""
        active = self._active
        args = self._trainer.args
        folders = self._folder.for_training(args, resumes=asked is True)
        if not active.order.folders:
            return asked
        segment = active.order.segment
        if segment and segment.kept is not None:
            folders += [str(active.paused_folder(folder, segment.kept)) for folder in folders]
        self._checkpoint = checkpoints.latest(active.job.group, folders, self._is_usable)
        if self._checkpoint and active.is_leader and not (segment and segment.rung):
            logger.info(f"Trial {active.trial.number} goes on from {self._checkpoint}.")
        # Scripts name the last checkpoint in their folder, which may be a damaged one of an earlier try.
        is_own = isinstance(asked, str | Path) and Path(asked).parent == Path(args.output_dir)
        return self._checkpoint or (None if is_own else asked)

    def _is_usable(self, checkpoint: Path) -> bool:
        """Tell whether a checkpoint is this trial's and has the optimizer, without which the weights would differ."""
        has_optimizer = any(checkpoint.glob("optimizer*")) or any(checkpoint.glob("global_step*"))
        return has_optimizer and checkpoints.stamp(checkpoint) not in self._active.order.foreign_checkpoints

    def goes_on_from(self, checkpoint: str | None) -> bool:
        """Tell whether it is the trial, and not the user, that resumes from this checkpoint."""
        return checkpoint is not None and checkpoint == self._checkpoint

    def on_train_begin(self) -> Rungs | None:
        """Collective, after the trainer's callbacks. Return what the scheduler needs to follow each step."""
        active = self._active
        trainer = self._trainer
        trainers = self._trainers
        self._loggers_are_open = True
        if active.job.group.size < active.job.size:
            devices.refuse_another_ranks_device(trainer)
        if self._rates:
            self._rates.begin()
        if self.scoring is None:
            return None
        steps_per_epoch = TrainerSession.of(trainer).steps_per_epoch
        unit = self.scoring.unit(steps_per_epoch) if steps_per_epoch and active.order.scales_steps else None
        self._step_scale = (unit, steps_per_epoch) if unit and steps_per_epoch else (1, 1)
        self._first_step = trainers.steps_before
        trainers.steps_before = self._comparable(trainer.state.max_steps)
        active.report_again(self._comparable(trainer.state.global_step))
        if active.order.segment:
            if trainers.scheduled not in (None, trainer.args.output_dir):
                raise SearchRefused(
                    "With scheduler='halving', only one training of a trial may have a PruningCallback, because "
                    "its rungs decide when the trial pauses. Give the callback to one trainer, or use a pruner."
                )
            trainers.scheduled = trainer.args.output_dir
            self._rungs = Rungs(
                active, active.order.segment, self.scoring.score_of, self.report, self.scoring.may_skip_evaluations
            )
        return self._rungs

    def _comparable(self, step: int) -> int:
        """Return the step that stands for the same rows in all trials, whatever their batch sizes."""
        unit, steps_per_epoch = self._step_scale
        return self._first_step + math.ceil(step * unit / steps_per_epoch)

    def report(self, score: float) -> None:
        """Collective: report the score at the present step, and raise on all ranks if the pruner says so."""
        self._active.report_and_prune(score, self._comparable(self._trainer.state.global_step))
        if self._rungs:
            self._rungs.offer(score)

    def on_step_end(self) -> None:
        state = self._trainer.state
        self._active.note_step(state.global_step, state.max_steps)

    def on_train_end(self) -> None:
        self._loggers_are_open = False

    def _close_loggers(self, trainer: Trainer) -> None:
        if self._loggers_are_open:
            self._loggers_are_open = False
            close_loggers(trainer)

    # The end of the trial.

    @property
    def may_hold_memory(self) -> bool:
        return self._trainer is not None and self._trainer.model is not None

    def detach(self) -> None:
        """Let go of the trainer. One that the user has kept stays usable, and any other's DeepSpeed engine is freed."""
        if self._trainer is not None:
            TrainerSession.of(self._trainer).trial = None
        elif self._engine_owner is not None:
            self._engine_owner.free_memory()
        self._engine_owner = None
