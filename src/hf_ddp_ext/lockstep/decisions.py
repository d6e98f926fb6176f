"""Stopping, saving, evaluating and logging: if any rank asks for it, all ranks do it, at the same step."""

from collections.abc import Callable
from typing import Any

import torch

from hf_ddp_ext.bridge import contract
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import session
from hf_ddp_ext.lockstep.bookmark import RandomState
from hf_ddp_ext.lockstep.evaluation import share_metrics
from hf_ddp_ext.lockstep.feed import Feed
from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.signals import Preempted

_STOPS = ("should_training_stop", "should_epoch_stop")
_FLAGS = (*_STOPS, "should_save", "should_evaluate", "should_log")


class Decisions:
    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._job = trainer, job
        self.feed: Feed | None = None
        self.owed: set[str] = set()
        """What was asked for, but is left to the resumed job because this one is being preempted."""
        self.saved_step: int | None = None
        self.epoch_has_ended = False
        self._held: set[str] = set()
        self._preempted = False

    def hold_stops(self, control: Any) -> None:
        """Keep Trainer from leaving in the middle of a step. The request is put to all ranks when the step ends."""
        for flag in _STOPS:
            if getattr(control, flag):
                self._held.add(flag)
                setattr(control, flag, False)

    def agree(self, read_ahead: bool = False) -> None:
        """Collective: give every rank the union of all ranks' flags."""
        self._job.check()
        control = self._trainer.control
        wanted = sum(1 << bit for bit, flag in enumerate(_FLAGS) if getattr(control, flag) or flag in self._held)
        self._held.clear()
        preempted = self._job.preempted
        # Reading before an evaluation or a save would change the order in which random numbers are drawn.
        offer = self.feed.offer(read_ahead and not wanted and not preempted) if self.feed else None
        answers = self._job.group.exchange("the end of a training step", [wanted, preempted, offer and list(offer)])
        for bit, flag in enumerate(_FLAGS):
            setattr(control, flag, any(answer[0] >> bit & 1 for answer in answers))
        if self.feed:
            self.feed.accept([answer[2] for answer in answers])
        if any(answer[1] for answer in answers):
            self._put_off()

    def _put_off(self) -> None:
        """There is time for a checkpoint and no more."""
        control, args = self._trainer.control, self._trainer.args
        self._preempted = True
        if self.feed and self.feed.epoch_is_over and not self.epoch_has_ended:
            self.owed |= {"should_evaluate"} if args.eval_strategy == "epoch" else set()
            self.owed |= {"should_save"} if args.save_strategy == "epoch" else set()
        self.owed |= {
            flag for flag in ("should_training_stop", "should_save", "should_evaluate") if getattr(control, flag)
        }
        if "should_evaluate" not in self.owed:
            self.owed.discard("should_save")
        control.should_evaluate = control.should_save = False

    def after_step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Surrounds Trainer's logging, evaluating and saving, each of which calls callbacks that may ask for more."""
        trainer = self._trainer
        self.agree(read_ahead=not self.epoch_has_ended)
        control = trainer.control
        if control.should_log or control.should_evaluate or control.should_save:
            with Hooks() as hooks:
                if control.should_log:
                    hooks.around(trainer, "log", self._first_log())
                hooks.around(trainer, contract.SCHEDULED_EVALUATION, self._evaluate)
                try:
                    original(*args, **kwargs)
                except Preempted:  # raised on all ranks, by an evaluation that was cut short
                    self._put_off()
            if self.saved_step == trainer.state.global_step:
                self.agree()
        if self._preempted:
            self._save_and_leave(lambda: original(*args, **kwargs))
        if self.epoch_has_ended and self._job.group.size > 1:
            # What has not been logged goes into the training loss, which Trainer takes from this rank alone.
            unlogged = args[0] if args else kwargs["tr_loss"]
            losses = self._job.group.exchange("the training loss", unlogged.item())
            unlogged.fill_(sum(losses) / len(losses))

    def _first_log(self) -> Callable[..., Any]:
        """Only Trainer's own call is known to happen on all ranks. Users also call `log` on one."""
        calls = 0

        def log(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            first = calls == 1 and self._trainer.control.should_log and "learning_rate" in (args[0] if args else {})
            result = original(*args, **kwargs)
            if first:
                self.agree()
            return result

        return log

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, evaluations = RandomState.capture([]), session.of(self._trainer).evaluations
        try:
            with Hooks() as hooks:  # outside a subclass's own evaluate, which may add metrics
                hooks.after(self._trainer, "evaluate", lambda metrics: share_metrics(self._job.group, metrics))
                metrics = original(*args, **kwargs)
        except Preempted:
            before.restore([])  # the resumed job evaluates again, and must draw the same numbers
            self._trainer.control.should_evaluate = True
            raise
        except RuntimeError as error:
            # Trainer wraps it to say that auto_find_batch_size does not cover evaluation, which here it does.
            if type(error) is RuntimeError and isinstance(error.__cause__, torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise
        if session.of(self._trainer).evaluations == evaluations and self._job.size > 1 and self._job.rank == 0:
            say_once(
                f"{type(self._trainer).__name__} evaluates without Trainer's evaluation_loop. All ranks get rank 0's "
                "metrics, but that each row counts once, and an exact mean loss, cannot be guaranteed."
            )
        self._trainer.control.should_evaluate = False  # a subclass's evaluate may skip the event that does this
        self.agree()
        return metrics

    def _save_and_leave(self, act: Callable[[], None]) -> None:
        trainer = self._trainer
        if self.saved_step != trainer.state.global_step or self.owed or trainer.args.save_only_model:
            control = trainer.control
            control.should_log, control.should_evaluate, control.should_save = False, False, True
            with Hooks() as hooks:
                hooks.set(trainer.args, "save_only_model", False)
                act()
        if self._job.group.rank == 0:
            logger.warning(
                f"SIGTERM: saved a checkpoint at step {trainer.state.global_step}; exiting with code 143. Go on with "
                "resume_from_checkpoint=True, or load_if_exists=True for a search."
            )
        self._job.group.meet("the end of the preempted run")  # the first rank to exit makes the launcher end the rest
        raise Preempted
