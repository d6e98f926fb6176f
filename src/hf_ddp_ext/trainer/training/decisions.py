"""Stopping, saving, evaluating and logging: if any rank asks for it, all ranks do it, at the same step."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerControl

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.checkpoint import callback_state
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.evaluation.metrics import Metrics, share_metrics
from hf_ddp_ext.trainer.session import StepHooks
from hf_ddp_ext.trainer.strategies import Strategy

_STOPS = ("should_training_stop", "should_epoch_stop")
_FLAGS = (*_STOPS, "should_save", "should_evaluate", "should_log")


class Decisions:
    """Gives all ranks the same `TrainerControl`, and turns SIGTERM into a checkpoint at the end of a step."""

    def __init__(
        self, strategy: Strategy, job: Job, returns_on_sigterm: bool, trial: object, ignore_keys: list[str] | None
    ) -> None:
        """`trial` and `ignore_keys` are the arguments of train()."""
        self.trial = trial
        self.ignore_keys = ignore_keys
        self._strategy = strategy
        self._trainer = strategy.trainer
        self._job = job
        self._session = strategy.session
        self._returns_on_sigterm = returns_on_sigterm
        self.pending: set[str] = set()
        """What was asked for, but is left to the resumed job because this one is being preempted."""
        self.stop_holds = False
        """Training was stopped by a callback's counters. Unlike a stop for a time limit, that would come again."""
        self.saved_step: int | None = None
        self.saves = 0
        self.epoch_has_ended = False
        self.is_resumed = False
        """The run goes on from a checkpoint that this package wrote."""
        self.buffer_source: int | None = None
        """The rank whose buffers all ranks take, after a step has run."""
        self.rungs: StepHooks | None = None
        self.unlogged: torch.Tensor | None = None
        """The sum of the losses since the last log. A resumed trial starts with that of its checkpoint."""
        self._held: set[str] = set()
        self._preempted = self._is_logging = self._carries_losses = self._has_compared_weights = False

    def state_dict(self) -> dict[str, Any]:
        """Collective: return what is still to be done, and in a trial the sums behind the training loss."""
        group = self._job.group
        stops = ["should_training_stop"] if group.any("a checkpoint", [self.stop_holds])[0] else []
        losses = None
        if self._session.trial:
            own = 0.0 if self.unlogged is None else self.unlogged.item()
            losses = (*internals.logged_loss(self._trainer), fmean(group.all_gather_object("the training loss", own)))
        return {"pending": sorted(self.pending) + stops, "epoch_has_ended": self.epoch_has_ended, "losses": losses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """What was pending is done later, through `act`, when the random state is back."""
        self.is_resumed = True
        if state["losses"] and self._session.trial:  # the training loss may be the trial's score
            logged, step, unlogged = state["losses"]
            internals.set_logged_loss(self._trainer, logged, step)
            self.unlogged = torch.tensor(unlogged, device=self._trainer.args.device)
            self._carries_losses = True

    def count_unlogged_losses(self) -> None:
        """A run that has no step left must still end with its whole training loss."""
        if self._carries_losses and self.unlogged is not None:
            logged, step = internals.logged_loss(self._trainer)
            internals.set_logged_loss(self._trainer, logged + self.unlogged.item(), step)

    def act(self) -> None:
        """Collective, before a resumed run's first step: do what the control's flags ask for."""
        self._trainer.control.should_log &= self._carries_losses  # only a trial's checkpoint has the losses to log
        loss = torch.zeros((), device=self._trainer.args.device) if self.unlogged is None else self.unlogged
        internals.log_save_evaluate(self._trainer, self.trial, self.ignore_keys, loss)

    def hold_stops(self, control: TrainerControl) -> None:
        """Keep Trainer from leaving in the middle of a step. The request is put to all ranks when the step ends."""
        for flag in _STOPS:
            if getattr(control, flag):
                self._held.add(flag)
                setattr(control, flag, False)

    def agree(self) -> None:
        """Collective: give every rank the union of all ranks' flags."""
        self._job.check()
        control, source, self.buffer_source = self._trainer.control, self.buffer_source, None
        wanted = sum(1 << bit for bit, flag in enumerate(_FLAGS) if getattr(control, flag) or flag in self._held)
        self._held.clear()
        own = (wanted, self._job.preempted, None if source is None else self._strategy.buffer_state())
        answers = self._job.group.all_gather_object("the end of a training step", own)
        for bit, flag in enumerate(_FLAGS):
            setattr(control, flag, any(answer[0] >> bit & 1 for answer in answers))
        if source is not None:
            self._strategy.sync_buffers([answer[2] for answer in answers], source)
        if any(answer[1] for answer in answers):
            self._put_off()

    def _put_off(self) -> None:
        """Leave everything but a checkpoint to the resumed job."""
        control = self._trainer.control
        self._preempted = True
        if control.should_evaluate:
            self.pending |= {"should_evaluate", "should_save"} if control.should_save else {"should_evaluate"}
        control.should_evaluate = control.should_save = False

    def after_step(self, original: Callable[..., None], tr_loss: torch.Tensor, *args: object, **kwargs: object) -> None:
        """Surround Trainer's logging, evaluating and saving, each of which calls callbacks that may ask for more."""
        trainer = self._trainer
        group = self._job.group
        if self._carries_losses and self.unlogged is not None and self.unlogged is not tr_loss:
            tr_loss += self.unlogged
            self._carries_losses = False
        self.unlogged = tr_loss
        self.agree()
        self._is_logging = trainer.control.should_log
        saves = self.saves
        try:
            if self.rungs:
                self.rungs.before_acting()
            original(tr_loss, *args, **kwargs)
            if self.saves != saves:
                self.agree()
            if self.rungs and not self._preempted:
                is_saved = self.saves != saves and not trainer.args.save_only_model
                self.rungs.after_acting(is_saved, self.epoch_has_ended)
        except Preempted:  # raised on all ranks, by an evaluation that was cut short
            self._put_off()
        finally:
            self._is_logging = False
        if self._preempted:
            self._save_and_leave(lambda: original(tr_loss, *args, **kwargs))
        if self.epoch_has_ended and group.size > 1:
            # What has not been logged goes into the training loss, which Trainer takes from this rank alone.
            answers = group.all_gather_object(
                "the training loss", (tr_loss.item(), trainer.control.should_training_stop)
            )
            tr_loss.fill_(sum(loss for loss, _ in answers) / len(answers))
            if all(stops for _, stops in answers):  # loading the best model would hide a difference
                self.compare_weights()

    def compare_weights(self) -> None:
        """Collective, at the end of training. Only the first call does anything."""
        if not self._has_compared_weights:
            self._has_compared_weights = True
            self._strategy.compare_weights()

    def log(self, original: Callable[..., None], logs: Metrics, *args: object, **kwargs: object) -> None:
        """Only Trainer's own call is known to happen on all ranks. Users also call `log` on one."""
        is_trainers = self._is_logging and "learning_rate" in logs
        self._is_logging &= not is_trainers
        original(logs, *args, **kwargs)
        if is_trainers:
            self.agree()

    def evaluate(self, original: Callable[..., Metrics], *args: object, **kwargs: object) -> Metrics:
        trainer = self._trainer
        job = self._job
        # This is eval_on_start, which an unbroken run would not do here. It must not use up any patience.
        is_extra = self.is_resumed and bool(kwargs.get("skip_scheduler"))
        if is_extra and self._session.trial:
            return {}
        before = RandomState.capture()
        evaluations = self._session.evaluations
        loaders_before = dict(self._session.eval_loaders)
        try:
            with Patcher() as patcher:
                patcher.apply(trainer, "evaluate", self.share_metrics)
                if is_extra:
                    callback_state.hide(trainer, patcher)
                metrics = original(*args, **kwargs)
        except Preempted:
            before.restore()  # the resumed job evaluates again, and must draw the same numbers
            self._session.eval_loaders = loaders_before
            trainer.control.should_evaluate = True
            raise
        except RuntimeError as error:
            # Trainer wraps it to say that auto_find_batch_size does not cover evaluation, which here it does.
            if type(error) is RuntimeError and isinstance(error.__cause__, torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise
        if self._session.evaluations == evaluations and job.size > 1 and job.rank == 0:
            say_once(
                f"{type(trainer).__name__} evaluates without Trainer's evaluation_loop. All ranks get rank 0's "
                "metrics, but that each row counts once, and an exact mean loss, cannot be guaranteed."
            )
        trainer.control.should_evaluate = False  # a subclass's evaluate may skip the event that does this
        self.agree()
        return metrics

    def share_metrics(self, original: Callable[..., Metrics], *args: object, **kwargs: object) -> Metrics:
        metrics = original(*args, **kwargs)
        share_metrics(self._job.group, metrics)
        return metrics

    def _save_and_leave(self, act: Callable[[], None]) -> None:
        trainer = self._trainer
        job = self._job
        if self.saved_step != trainer.state.global_step or self.pending or trainer.args.save_only_model:
            control = trainer.control
            control.should_log = False
            control.should_evaluate = False
            control.should_save = True
            with Patcher() as patcher:
                patcher.set(trainer.args, "save_only_model", False)
                act()
        if job.group.rank == 0 and not job.is_draining:
            ending = "training stops" if self._returns_on_sigterm else "exiting with code 143"
            logger.warning(
                f"SIGTERM: saved a checkpoint at step {trainer.state.global_step}; {ending}. Go on with "
                "resume_from_checkpoint=True, or load_if_exists=True for a search."
            )
        job.group.barrier("the end of the preempted run")  # the first rank to exit makes the launcher end the rest
        if not self._returns_on_sigterm:
            raise Preempted
        job.preemption_was_handled()
        self._preempted = False
        trainer.control.should_training_stop = True
