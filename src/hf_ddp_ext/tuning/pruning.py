"""Reporting a trainer's evaluations to a trial, at steps that can be compared between trials."""

import dataclasses
import math
from collections.abc import Mapping

import optuna
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.trainer import notes
from hf_ddp_ext.tuning import scores, trial_trainers
from hf_ddp_ext.tuning.rungs import Rungs


def comparable_step(step: int, steps_per_epoch: int | None, unit: int | None) -> int:
    """Return the step that a run with `unit` steps in an epoch would have reached on the same rows."""
    return math.ceil(step * unit / steps_per_epoch) if unit and steps_per_epoch else step


class MetricPruner(TrainerCallback):
    """The workings of `hf_ddp_ext.PruningCallback`."""

    def __init__(self, trial: optuna.trial.BaseTrial, metric: str) -> None:
        active = active_trial.current()
        self._trial, self._active = trial, active if active and active.trial is trial else None
        if not isinstance(trial, optuna.trial.BaseTrial) or not isinstance(metric, str):
            raise TypeError(f"PruningCallback takes a trial and a metric's name, not {trial!r} and {metric!r}.")
        if self._active and len(self._active.order.directions) > 1:
            raise SearchRefused("Optuna cannot prune a study with several objectives. Leave out PruningCallback.")
        self._names = [metric, metric.replace("/", "_"), f"eval_{metric}"]
        self._is_training = self._has_found = False
        self._seen: list[str] = []
        self._first = 0
        self._steps_per_epoch: int | None = None
        self._unit: int | None = None
        self._rungs: Rungs | None = None

    def _step(self, step: int) -> int:
        return self._first + comparable_step(step, self._steps_per_epoch, self._unit)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *unused: object, **kw: object) -> None:
        self._is_training, self._args = True, args
        if (active := self._active) and (trainer := (trainers := trial_trainers.of(active)).current) and trainer():
            self._steps_per_epoch = notes.of(trainer()).steps_per_epoch
            if self._steps_per_epoch and active.order.scales_steps:
                self._unit = active.trial.step_unit(self._steps_per_epoch)
            self._first = trainers.steps_before
            trainers.steps_before = self._step(state.max_steps)
            self._has_found |= bool(active.order.reported or (active.order.leg and active.order.leg.rung))
            active.report_again(self._step(state.global_step))
            if active.order.leg:
                if trainers.scheduled not in (None, args.output_dir):
                    raise SearchRefused(
                        "With scheduler='halving', only one training of a trial may have a PruningCallback, because "
                        "its rungs decide when the trial pauses. Give the callback to one trainer, or use a pruner."
                    )
                trainers.scheduled = args.output_dir
                trainers.rungs = self._rungs = Rungs(active, self._value_in, self._step, may_skip=False)

    def _value_in(self, metrics: Mapping[str, float]) -> float | None:
        name = next((name for name in self._names if name in metrics), None)
        if name is None:  # it may be among the next evaluation's metrics
            self._seen += metrics
            return None
        self._has_found = True
        if self._active:
            self._active.tell_goal(dataclasses.replace(scores.goal_of(name, self._args), is_score=False))
        return float(metrics[name])

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        if not (self._is_training and state.global_step and metrics):
            return
        if (value := self._value_in(metrics)) is None:
            return
        if self._active:
            self._active.metrics = dict(metrics)
            self._active.report_and_prune(value, self._step(state.global_step))
            if self._rungs:
                self._rungs.offer(value)
            return
        self._trial.report(value, state.global_step)
        if self._trial.should_prune():
            raise optuna.TrialPruned

    def _refuse_if_missing(self) -> None:
        if self._seen and not self._has_found:
            seen, self._seen = list(dict.fromkeys(self._seen)), []
            raise SearchRefused(
                f"PruningCallback watches {self._names[0]!r}, but the evaluations have only {', '.join(seen)}."
                f"{nearest(self._names[0], seen)}"
            )

    def on_train_end(self, *unused: object, **kwargs: object) -> None:
        self._is_training = False
        self._refuse_if_missing()
