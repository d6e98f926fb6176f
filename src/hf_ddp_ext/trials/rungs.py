"""A training under the scheduler: where its rungs are, its score at each, and the state that it saves to pause."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress

import torch
from transformers import (
    DefaultFlowCallback,
    EarlyStoppingCallback,
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
)

from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.halving import rung_steps
from hf_ddp_ext.search.halving.promotion import RUNGS
from hf_ddp_ext.search.halving.rung_steps import TrainingSchedule
from hf_ddp_ext.search.messages import RungReached, Segment
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, Paused
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trainer.session import Epochs, TrainerSession
from hf_ddp_ext.trainer.training import by_length
from hf_ddp_ext.trials import scores

_FP16_PATIENCE = 8  # a forward pass may overflow now and then, and the loss scaler skips that step
_PASSIVE_CALLBACKS = (DefaultFlowCallback, PrinterCallback, ProgressCallback)


class Rungs:
    """Follows one trainer through one segment. `score` may give None."""

    def __init__(
        self,
        active: ActiveTrial,
        segment: Segment,
        score: Callable[[Metrics], float | None],
        report: Callable[[float], None],
        may_skip: bool,
    ) -> None:
        self._active = active
        self._score = score
        self._report = report
        self._segment = segment
        self._next = segment.rung
        self._may_skip = may_skip
        self._offered: tuple[int, float] | None = None
        self._losses: list[torch.Tensor] = []
        self._bad_steps = 0
        self._tried: int | None = None
        self.may_cut_batches = False

    def begin(self, trainer: Trainer, batches: Epochs, trial: object, ignore_keys: list[str] | None) -> None:
        """Collective, when Trainer has planned its steps and loaded any checkpoint."""
        strategy = strategies.choose(trainer, self._active.job.group)
        self._batches = batches
        self._trainer = trainer
        args = trainer.args
        state = trainer.state
        self._trial = trial
        self._ignore_keys = ignore_keys
        self._can_widen = batches.can_deal_again() and not strategy.is_sharded and self._active.may_widen
        interval = {"steps": state.eval_steps, "epoch": batches.steps_per_epoch}.get(args.eval_strategy) or 0
        delay = (args.eval_delay or 0) / (interval if args.eval_strategy == "steps" else 1)
        first = max(1, math.ceil(delay)) * interval
        self._evaluations = range(int(first), state.max_steps, int(interval)) if interval else range(0)
        # Ranks may have different callbacks and hooks, but must place the rungs and evaluate alike.
        own = [
            not _nothing_needs_evaluations(trainer),
            bool(_callbacks_that_may_add_metrics(trainer)),
            not by_length.is_known_to_be_safe(strategy),
            any(isinstance(each, EarlyStoppingCallback) for each in trainer.callback_handler.callbacks),
        ]
        needs_evaluations, self._has_adders, needs_whole_batches, stops_early = strategy.group.any("the rungs", own)
        self._may_skip &= not needs_evaluations
        # Moving a rung to an evaluation saves nothing if that one could be skipped.
        anchors = range(0) if self._may_skip else self._evaluations
        training = TrainingSchedule(state.max_steps, args.get_warmup_steps(state.max_steps), anchors, stops_early)
        # A callback may add the metric that is scored, and would not be called for an evaluation of ours.
        self._steps = rung_steps.place_rungs(training, always_snap=self._has_adders, version=self._segment.rules)
        self._first_step = state.global_step
        self._training_seconds = 0.0
        self._clock = time.monotonic()
        self.may_cut_batches = not needs_whole_batches
        # An evaluation draws a random number, so leaving one out changes the dropout masks, as cutting batches does.
        self._may_skip &= self.may_cut_batches

    def offer(self, score: float) -> None:
        """Note the score of an evaluation that Trainer has made."""
        self._offered = (self._trainer.state.global_step, score)

    def see(self, loss: torch.Tensor, has_labels: bool) -> None:
        """Note a batch's loss."""
        if has_labels:
            self._losses.append(loss)

    @property
    def is_due(self) -> bool:
        return self._next < RUNGS and 0 < self._steps[self._next] <= self._trainer.state.global_step

    def before_acting(self) -> None:
        """Collective, after a step and before Trainer logs, evaluates and saves."""
        trainer, losses, self._losses = self._trainer, self._losses, []
        self._training_seconds += time.monotonic() - self._clock
        is_bad = bool(losses) and not bool(torch.stack(losses).isfinite().all())
        is_bad, has_losses = self._active.job.group.any("the check of the loss", [is_bad, bool(losses)])
        if is_bad:
            self._bad_steps += 1
        elif has_losses:
            self._bad_steps = 0
        if self._bad_steps >= (_FP16_PATIENCE if trainer.args.fp16 else 1):
            if self._active.is_leader:
                number = self._active.trial.number
                step = trainer.state.global_step
                logger.info(f"Trial {number} stops at step {step}, because its loss is no longer finite.")
            self._report(math.nan)
            self._reach(self._next + 1, math.nan)
            self._pause()
        if self._may_skip and not (self.is_due or trainer.control.should_training_stop):
            trainer.control.should_evaluate = False

    def after_acting(self, has_checkpoint: bool, epoch_has_ended: bool) -> None:
        """Collective: at a rung, raise `Paused` on all ranks unless the scheduler lets the trial go on."""
        step = self._trainer.state.global_step
        awaits_epoch_end = self._batches.epoch_is_over and not epoch_has_ended  # Trainer calls again after that event
        if self.is_due and not (awaits_epoch_end or self._trainer.control.should_training_stop):
            score = self._offered[1] if self._offered and self._offered[0] == step else None
            is_coming = self._steps[self._next] in self._evaluations and step != self._first_step
            if score is None and not is_coming and self._tried != self._next:
                self._tried = self._next  # if it lacks the metric, the rung waits for an evaluation that has it
                score = self._evaluate_silently()
            if score is not None:
                self._next = sum(each <= step for each in self._steps)
                if (verdict := self._reach(self._next, score)) == "save and pause":
                    self._save(has_checkpoint)
                if verdict != "go on":
                    self._pause()
        self._clock = time.monotonic()

    def _evaluate_silently(self) -> float | None:
        """Evaluate and report, unseen by logs and generators. Callbacks hear of it only if they add the metric."""
        trainer = self._trainer
        with Patcher() as patcher:
            patcher.set(TrainerSession.of(trainer), "cuts_evaluation", self.may_cut_batches and not self._has_adders)
            metrics = scores.evaluate_silently(trainer, self._ignore_keys)
        score = self._score_once(metrics, may_lack_metric=self._has_adders)
        if score is None and self._has_adders:
            with Patcher() as patcher, RandomState.preserved(trainer.args.device):
                patcher.set(trainer.callback_handler, "callbacks", _callbacks_that_may_add_metrics(trainer))
                trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
            score = self._score_once(metrics)
        if score is not None:
            self._active.metrics = dict(metrics)
            self._report(score)
        return score

    def _score_once(self, metrics: Metrics, may_lack_metric: bool = False) -> float | None:
        def score() -> float | None:
            with suppress(KeyError) if may_lack_metric else nullcontext():
                return self._score(metrics)
            return None

        return self._active.ask_once("the score at a rung", score)

    def _reach(self, rungs: int, score: float) -> str:
        active = self._active
        state = self._trainer.state
        pace = self._training_seconds / max(1, state.global_step - self._first_step)
        overhead = time.monotonic() - active.began - self._training_seconds
        left = overhead + pace * (state.max_steps - state.global_step) * active.order.groups
        report = RungReached(active.trial.number, rungs, score, left, _state_bytes(self._trainer), self._can_widen)
        report.keeps_best = self._trainer.args.load_best_model_at_end
        return active.ask_once("the scheduler's verdict", lambda: active.trial.reach_rung(report))

    def _pause(self) -> None:
        self._active.has_paused = True
        raise Paused

    def _save(self, has_checkpoint: bool) -> None:
        """Write an ordinary checkpoint into a hidden folder, unless Trainer has just written one."""
        folder = self._active.paused_folder(internals.run_dir(self._trainer, self._trial), self._next - 1)
        self._active.stale.make_room()
        if not has_checkpoint:
            internals.save_checkpoint_into(self._trainer, self._trial, folder)


def _nothing_needs_evaluations(trainer: Trainer) -> bool:
    """Tell whether no callback, logger, best-model rule or learning-rate schedule looks at the evaluations."""
    kinds = [type(callback) for callback in trainer.callback_handler.callbacks]
    is_passive = all(kind in _PASSIVE_CALLBACKS or kind.__module__.startswith("hf_ddp_ext.") for kind in kinds)
    return is_passive and trainer.args.metric_for_best_model is None and not trainer.args.load_best_model_at_end


def _callbacks_that_may_add_metrics(trainer: Trainer) -> list[TrainerCallback]:
    listeners = [each for each in trainer.callback_handler.callbacks if hasattr(each, "on_evaluate")]
    return [each for each in listeners if not each.on_evaluate.__module__.startswith(("transformers.", "hf_ddp_ext."))]


def _state_bytes(trainer: Trainer) -> int:
    """Estimate a checkpoint's size: the trained weights, and twice that for Adam. PEFT saves no frozen weights."""
    saves_frozen = not hasattr(trainer.model, "get_base_model")
    return sum(
        (getattr(each, "ds_numel", None) or each.numel())
        * each.element_size()
        * (3 if each.requires_grad else saves_frozen)
        for each in trainer.model.parameters()
    )
