"""What a scored training tells the coordinator while it runs."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict

from torch import nn
from transformers import TrainerControl, TrainerState, TrainingArguments

from hf_ddp_ext.errors import RankFailure, SearchRefused
from hf_ddp_ext.log import nearest
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, PrunedTogether
from hf_ddp_ext.trials.pruning import MetricPruner
from hf_ddp_ext.trials.scoring import evaluating, rows
from hf_ddp_ext.trials.scoring.score_messages import Measures, ScoreRequest

_LOOKS = (1 / 4, 1 / 2)
_MOST_POINTS = 50
trial_log = logging.getLogger("hf_ddp_ext.trial")
"""It is silent, except in a process that has a trial's log for its output."""
trial_log.propagate = False

Look = Callable[[bool], tuple[Mapping[str, float], list[float]]]
"""Evaluates the model as it is now, and returns its metrics and, if asked, its score by row."""


class Reporter(MetricPruner):
    """Reports the metric during one training. Unless trials are stopped early, it may also come only afterwards."""

    def __init__(self, active: ActiveTrial, request: ScoreRequest, measures: Measures, look: Look | None) -> None:
        super().__init__(active.trial, request.metric.name)
        self._names = request.metric.spellings
        self._owner = active
        self._request = request
        self._measures = measures
        self._look = look if request.looks_early else None
        self._watched: nn.Parameter | None = None
        self.is_on_validation = True
        """Whether the evaluation in progress is on the validation data."""

    def on_train_begin(self, args: TrainingArguments, *rest: TrainerState, **kwargs: nn.Module) -> None:  # type: ignore[override]
        super().on_train_begin(args)
        if self._request.watches_weights:
            trained = (each for each in kwargs["model"].parameters() if each.requires_grad)
            self._watched = min(trained, key=lambda each: getattr(each, "ds_numel", each.numel()) or math.inf)
        if self._request.wants_untrained and not rest[0].global_step:
            metrics, by_row = self._try_looking(wants_rows=True)
            if name := evaluating.name_in(metrics, self._request.metric):
                self._measures.untrained = _finite(metrics[name])
                self._measures.untrained_loss = _finite(evaluating.loss_beside(name, metrics))
                self._measures.untrained_rows = by_row
                self._store()

    def _try_looking(self, wants_rows: bool) -> tuple[Mapping[str, float], list[float]]:
        """Evaluate now, or return nothing. The user's metrics need not work for a model that has hardly trained."""
        try:
            return self._look(wants_rows) if self._look else ({}, [])
        except RankFailure:
            raise
        except Exception as error:
            trial_log.info(f"hf-ddp goes on without an early evaluation, which raised {error!r}")
            return {}, []

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._refuse_if_missing()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kw: object) -> None:
        if self._watched is not None:
            self._end_if_diverged(self._watched)
        looks = {math.ceil(share * state.max_steps) for share in _LOOKS} - {state.max_steps}
        if state.global_step in looks and not self._owner.job.group.any("an early look", [control.should_evaluate])[0]:
            self._note(args, state, control, self._try_looking(wants_rows=False)[0])

    def _end_if_diverged(self, weight: nn.Parameter) -> None:
        """Collective: end the training if this weight is not finite. A loss that is not finite reaches them all."""
        is_bad = not bool(rows.local_part(weight).isfinite().all())
        if self._owner.job.group.any("the check of the weights", [is_bad])[0]:
            trial_log.info("hf-ddp ends this training, because its weights are no longer finite.")
            self._measures.has_diverged = True
            self._store()
            self._owner.was_pruned = True
            raise PrunedTogether

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        # The training loss is logged on all ranks at once. What a user's callback logs may not be.
        if self._request.metric.is_from_training and logs and "loss" in logs and "learning_rate" in logs:
            super().on_evaluate(args, state, control, logs)

    def on_evaluate(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, float] | None = None,
        **kwargs: object,
    ) -> None:
        if self.is_on_validation and self._request.metric.may_be_of_validation and metrics:
            self._note(args, state, control, metrics)

    def _note(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Mapping[str, float]
    ) -> None:
        name = evaluating.name_in(metrics, self._request.metric)
        curve = self._measures.curve
        if name and self._look and state.global_step and len(curve) < _MOST_POINTS:
            share = state.global_step / state.max_steps
            curve.append([share, _finite(metrics[name]), _finite(evaluating.loss_beside(name, metrics))])
            self._store()
        super().on_evaluate(args, state, control, metrics)

    def _store(self) -> None:
        if self._owner.is_leader:
            self._owner.trial.note(measures=asdict(self._measures))

    def _refuse_if_missing(self) -> None:
        if self._request.stops_early and self._seen and not self._has_found:
            why = why_missing(self._request.metric, "has evaluated without", list(dict.fromkeys(self._seen)))
            raise SearchRefused(f"{why} Stopping trials early needs it in each evaluation.")


def why_missing(metric: Metric, verb: str, known: list[str]) -> str:
    names = [name for name in known if not name.endswith(("_runtime", "_per_second"))]
    remedy = " Trainer logs the training loss every --logging_steps steps." if metric.is_from_training else ""
    close = nearest(metric.canonical_name, known)
    return f"The script {verb} the metric {metric.name!r}.{close}{remedy} It has {', '.join(names)}."


def _finite(value: float | None) -> float | None:
    """Return None in place of a number that JSON cannot hold."""
    return float(value) if value is not None and math.isfinite(value) else None
