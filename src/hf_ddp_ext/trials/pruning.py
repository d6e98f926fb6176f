"""Reporting a trainer's evaluations to a trial."""

import dataclasses
from collections.abc import Mapping

import optuna
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import nearest
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.trials import scores
from hf_ddp_ext.trials.trial_callback import Scoring, TrialCallback, TrialTrainers


class MetricPruner(TrainerCallback):
    """The workings of `hf_ddp_ext.PruningCallback`."""

    def __init__(self, trial: optuna.trial.BaseTrial, metric: str) -> None:
        active = active_trial.current()
        self._trial = trial
        self._active = active if active and active.trial is trial else None
        if not isinstance(trial, optuna.trial.BaseTrial) or not isinstance(metric, str):
            raise TypeError(f"PruningCallback takes a trial and a metric's name, not {trial!r} and {metric!r}.")
        if self._active and len(self._active.order.directions) > 1:
            raise SearchRefused("Optuna cannot prune a study with several objectives. Leave out PruningCallback.")
        self._names = [metric, metric.replace("/", "_"), f"eval_{metric}"]
        self._is_training = False
        self._has_found = False
        self._seen: list[str] = []
        self._callback: TrialCallback | None = None

    def on_train_begin(self, args: TrainingArguments, *unused: object, **kwargs: object) -> None:
        self._is_training = True
        self._args = args
        active = self._active
        self._callback = TrialTrainers.of(active).training if active else None
        if active and self._callback:
            self._callback.scoring = Scoring(self._value_in, active.trial.step_unit)
            self._has_found |= bool(active.order.reported or (active.order.segment and active.order.segment.rung))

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
        if self._active and self._callback:
            self._active.metrics = dict(metrics)
            self._callback.report(value)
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
