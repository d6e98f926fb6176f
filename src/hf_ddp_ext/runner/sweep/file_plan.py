"""The plan of `hf-ddp sweep`, whose trials come from a sweep file."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.script.flags import Value, as_text
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep.script_setup import ScriptSetup
from hf_ddp_ext.runner.sweep.search_flags import SearchFlags
from hf_ddp_ext.runner.sweep_file import sampling
from hf_ddp_ext.runner.sweep_file.parameters import Stored
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import results
from hf_ddp_ext.search.study.describe import best_trials
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.trials.scoring.score_messages import Measures
from hf_ddp_ext.tuner.budget import Budget
from hf_ddp_ext.tuner.plan import Assignment
from hf_ddp_ext.tuner.reruns import Contest, Side
from hf_ddp_ext.tuner.verdict import Question


class FilePlan:
    """The `Plan` that draws its trials from a sweep file. `earlier` has the values of `--start-from`."""

    def __init__(
        self, setup: ScriptSetup, flags: SearchFlags, budget: Budget, earlier: Sequence[Mapping[str, object]]
    ) -> None:
        self._setup = setup
        self._file = setup.file
        self._flags = flags
        self._budget = budget
        self._earlier = earlier
        self._remarks: list[str] = []

    def describe(self) -> list[str]:
        return []

    def first_trials(self) -> list[Assignment]:
        return [Assignment(values) for values in sampling.first_values(self._file, self._flags.seed)]

    def assign(self, trial: optuna.Trial) -> Assignment:
        return Assignment(sampling.values_of(self._file, partial(sampling.suggest, trial)))

    def arrange(self, study: optuna.Study, options: Options, context: SearchContext) -> int | None:
        file = self._file
        study.sampler = sampling.sampler_for(file, self._flags.seed, len(study.get_trials(deepcopy=False)))
        study.pruner = sampling.pruner_for(file)
        if not study.get_trials(deepcopy=False):
            self._queue_first(study)
        options.callbacks = [*(options.callbacks or ()), self._stop_when_due]
        options.n_trials = self._flags.count
        options.max_trials = None if file.run_cap is None else file.run_cap + len(SweepRecord.of(study).false_starts)
        if self._budget.deadline < math.inf:
            options.timeout = self._budget.seconds_left
            context.trainings_after = self._budget.ending(2)
        begun = sum(each.state != TrialState.WAITING and not TrialRecord.of(each).replaced for each in study.trials)
        limits = [options.n_trials, None if options.max_trials is None else options.max_trials - begun]
        limits += [study.sampler.trials_left(study)] if isinstance(study.sampler, sampling.GridSampler) else []
        left = min((each for each in limits if each is not None), default=None)
        if any(file.metric.is_reached_by(trial.values[0]) for trial in best_trials(study)):
            logger.info(f"The target of {file.metric.target:g} has been reached, so no new trial starts.")
            options.n_trials = 0
        elif options.max_trials is not None and begun + (options.n_trials or 1) > options.max_trials:
            room = f"leaves room for only {left} more trials" if left and left > 0 else "has been reached"
            logger.info(f"The file's run_cap of {file.run_cap} {room}. Raise it for more.")
        elif left is None and options.timeout is None:
            logger.info("With neither run_cap nor --count, the sweep goes on until `hf-ddp study stop` or Ctrl-C.")
        return left

    def _queue_first(self, study: optuna.Study) -> None:
        """Queue the file's `start` and the earlier values. Those outside its ranges are left to the sampler."""
        searched = self._file.searched
        for values in filter(None, [self._file.start, *self._earlier]):
            usable = {name: value for name, value in values.items() if name in searched and searched[name].holds(value)}  # type: ignore[arg-type]
            usable = {name: value for name, value in usable.items() if sampling.is_on_grid(searched[name], value)}  # type: ignore[arg-type]
            if usable:
                study.enqueue_trial(usable, skip_if_exists=True)
            else:
                logger.warning(f"None of {values} lies in this file's ranges, so they are not tried first.")

    def _stop_when_due(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """After a trial, stop at the target or the timeout. The scheduler fits its own work into the time."""
        budget = self._budget
        if trial.state == TrialState.COMPLETE and trial.duration and not self._flags.scheduler:
            budget.seconds_each = max(budget.seconds_each, trial.duration.total_seconds())
        if trial.state == TrialState.COMPLETE and self._file.metric.is_reached_by(trial.values[0]):
            study.stop()
        elif budget.seconds_each and not budget.has_time_for(1 + budget.ending(2)):
            self._remarks = ["The search stopped in order to end within its timeout."]
            study.stop()

    def conclude(self, study: optuna.Study) -> Contest | str:
        if not best_trials(study):
            return results.why_none_succeeded(study)
        best = study.best_trial
        record = TrialRecord.of(best)
        seconds = record.scheduled.get("seconds_spent", 0) + record.scheduled.get("seconds_left", 0)
        self._budget.seconds_each = seconds or (best.duration.total_seconds() if best.duration else 0.0)
        searched = self._file.searched
        drawn = {
            name: searched[name].restore(x) if name in searched else _decoded(x) for name, x in best.params.items()
        }
        findings = self._setup.findings
        own = {name: findings.own_value(name) for name in drawn if name not in self._setup.probed_with}
        baseline = Side("baseline", self._file.constants, own_values={k: v for k, v in own.items() if v is not None})
        others = len(study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]))
        question = Question(
            self._file.metric.name, others, self._budget.most_seeds, Measures(**record.measures).row_count
        )
        return Contest(baseline, Side("best", self._file.constants | drawn, best), question)

    def remarks(self, study: optuna.Study) -> list[str]:
        return self._remarks


def _decoded(stored: Stored) -> Value:
    """Return a value as the file had it. A study holds a list as JSON text."""
    with suppress(ValueError):
        if isinstance(stored, str) and isinstance(value := json.loads(stored), list) and as_text(value) == stored:
            return value
    return stored
