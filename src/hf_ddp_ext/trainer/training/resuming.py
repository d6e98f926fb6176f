"""Saving what a training loop needs to go on exactly where it was, and going on from there."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.patience import SAVING
from hf_ddp_ext.trainer.checkpoint import callback_state, checkpoints
from hf_ddp_ext.trainer.checkpoint.resume_state import ResumeState
from hf_ddp_ext.trainer.checkpoint.writer import CheckpointWriter
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data import random_state
from hf_ddp_ext.trainer.data.batch_iterator import BatchIterator
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training.decisions import Decisions


class Resumption:
    """Gathers the state of the loop's parts for each checkpoint, and gives them that of `checkpoint`, if any."""

    def __init__(self, strategy: Strategy, job: Job, decisions: Decisions, checkpoint: str | None) -> None:
        self._strategy = strategy
        self._trainer = strategy.trainer
        self._job = job
        self._decisions = decisions
        self._checkpoint = checkpoint
        self._load_random_state = internals.random_state_loader(self._trainer)
        self._batches: BatchIterator | None = None
        self._is_restored = False
        self.step = checkpoints.step_of(checkpoint) if checkpoint else None
        self.saved: ResumeState | None = None
        """It is None for a new run, and for a checkpoint that stock Trainer wrote."""
        self.skips_data = True
        self.stops_at_once = False
        """What was left to do has stopped the training before its first step."""
        self.has_ended_last_epoch = False

    def save_checkpoint(
        self, original: Callable[..., None], model: nn.Module, trial: object, *args: object, **kwargs: object
    ) -> None:
        self._job.position.mark(SAVING)
        write = partial(original, model, trial, *args, **kwargs)
        if self._strategy.manages_batches:
            saved = ResumeState(**self.state_dict())
            CheckpointWriter(self._strategy, trial).save(write, saved)
        else:
            write()
        self._decisions.saved_step = self._trainer.state.global_step
        self._decisions.saves += 1

    def state_dict(self) -> dict[str, Any]:
        """Collective."""
        data = self._batches.state_dict() if self._batches else {}
        callbacks = {
            "callbacks": callback_state.counters(self._trainer),
            "limits": callback_state.limits(self._trainer),
        }
        device = self._trainer.args.device
        if state := random_state.state_of_device(device):
            data["device_random"] = (device.type, state)
        return data | self._decisions.state_dict() | self._strategy.session.state_dict() | callbacks

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it at on_train_begin. The data has its state from `follow`, since Trainer plans its steps earlier."""
        self._decisions.load_state_dict(state)
        self._strategy.session.load_state_dict(state)
        if not self._trainer.args.restore_callback_states_from_checkpoint:
            callback_state.restore(self._trainer, state["callbacks"])

    def read(self) -> None:
        """Collective: take rank 0's state, with this rank's own random states if the checkpoint has them."""
        if self._checkpoint is None:
            return
        group = self._job.group
        own = ResumeState.load(Path(self._checkpoint), group.rank)
        if own and own.limits not in (None, callback_state.limits(self._trainer)):
            own.pending = [flag for flag in own.pending if flag != "should_training_stop"]
        self.saved = group.broadcast_object("the place to resume from", own)
        if self.saved and own:
            for name in ("random", "before_last_read", "earlier_epochs", "callbacks", "layout", "eval_loaders"):
                setattr(self.saved, name, getattr(own, name))
        if self.saved:
            self.saved.device_random = own.device_random if own else None

    def follow(self, batches: BatchIterator) -> None:
        """Collective: bring the data to its saved place, and save its place from now on."""
        self._batches = batches
        trial = self._strategy.session.trial
        if self._trainer.args.ignore_data_skip:  # that is about a resume that the user asks for, and not a trial's
            is_trials = trial is not None and trial.goes_on_from(self._checkpoint)
            self.skips_data = is_trials and batches.can_go_on_from(self.saved)
        if self.step is not None:
            batches.resume(self.saved, self.step, self.skips_data, self.restore)

    def load_rng_state(self, original: object, checkpoint: str) -> None:
        """Do nothing: `restore` loads it when the loader is back where it was."""

    def restore(self, epoch_is_over: bool) -> None:
        """Put back the random state, and do what the interrupted job had not yet done."""
        trainer = self._trainer
        saved = self.saved
        checkpoint = self._checkpoint
        has_acted = False
        if not self._is_restored and checkpoint:
            self._is_restored = True
            has_acted = True
            if saved and saved.layout and saved.layout.ranks != self._job.group.size:
                internals.load_first_ranks_random_state(checkpoint, saved.layout.ranks)  # it draws the later epochs
            self._load_random_state(checkpoint)
            if saved and saved.device_random and saved.device_random[0] == trainer.args.device.type:
                random_state.set_state_of_device(trainer.args.device, saved.device_random[1])
            self._act_on(saved.pending if saved else [])
        if epoch_is_over and saved and not saved.epoch_has_ended:
            saved.epoch_has_ended = True
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._decisions.act()
            self._decisions.epoch_has_ended = False
            has_acted = True
        self.stops_at_once |= has_acted and trainer.control.should_training_stop
        self.has_ended_last_epoch = self.stops_at_once and epoch_is_over

    def _act_on(self, flags: list[str]) -> None:
        for flag in flags:
            setattr(self._trainer.control, flag, True)
        self._decisions.stop_holds |= "should_training_stop" in flags
        if flags or (self._decisions.rungs and self._decisions.rungs.is_due):
            self._decisions.act()
