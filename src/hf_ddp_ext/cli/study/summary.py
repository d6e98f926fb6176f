"""What a study holds at one moment: its trials, its jobs, and why trials failed."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext import masking
from hf_ddp_ext.cli.study.usage import UsageError
from hf_ddp_ext.search.study import jobs, recovery
from hf_ddp_ext.search.study.describe import best_trials, short, step_of
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord
from hf_ddp_ext.search.study.results import findings

STATES = ("complete", "pruned", "failed", "interrupted", "running", "paused", "abandoned", "waiting")
_PLACE = re.compile(r"^Rank \d+ on \S+ failed in .*?: ")


@dataclass
class RunningJob:
    """A job that is working on the study. One that an earlier version started does not say how far it is."""

    id: str
    host: str
    pid: int
    done: int | None
    total: int | None
    seconds_left: float | None
    stopping: bool


def running_jobs(study: optuna.Study) -> list[RunningJob]:
    stopping = jobs.asked_to_stop(study)
    found = []
    for name, lease in jobs.leases(study).items():
        alive = jobs.is_known_alive(lease)
        if alive or (alive is None and time.time() - lease["renewed"] < recovery.LEASE_S):
            outlook = (lease.get("done"), lease.get("total"), lease.get("seconds_left"))
            found.append(RunningJob(name, lease["machine"].split()[0], lease["pid"], *outlook, name in stopping))
    return found


class Summary:
    """One reading of a study, so that every part of a status or a report tells of the same moment."""

    def __init__(self, study: optuna.Study) -> None:
        self.name = study.study_name
        self.directions = study.directions
        try:
            self.findings = findings(study)
        except ValueError as error:  # a newer release has written it
            raise UsageError(str(error)) from None
        best = [] if StudyRecord.of(study).no_winner else [trial.number for trial in best_trials(study)]
        self.trials = study.get_trials(deepcopy=False)
        self.best = [trial for trial in self.trials if trial.number in best]
        self.jobs = running_jobs(study)
        self.states = {trial.number: self._state_of(trial) for trial in self.trials}
        self.metrics = study.metric_names or [self._name_of_score(index) for index in range(len(self.directions))]

    def _name_of_score(self, index: int) -> str:
        """Return the one recorded metric that equals the score of every complete trial, if there is one."""
        candidates = [
            {name for name, value in metrics.items() if value == trial.values[index]}
            for trial in self.having("complete")
            if isinstance(metrics := trial.user_attrs.get("metrics"), dict)
        ]
        names = set.intersection(*candidates) if candidates else set()
        return names.pop() if len(names) == 1 else "score" if len(self.directions) == 1 else f"score {index}"

    def _state_of(self, trial: FrozenTrial) -> str:
        try:
            record = TrialRecord.of(trial)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if trial.state == TrialState.FAIL:
            return "interrupted" if record.replaced else "failed"
        if trial.state == TrialState.RUNNING and record.paused:
            return "paused"
        if trial.state == TrialState.RUNNING and record.job:
            return "running" if any(job.id == record.job for job in self.jobs) else "abandoned"
        return trial.state.name.lower()

    def having(self, *states: str) -> list[FrozenTrial]:
        return [trial for trial in self.trials if self.states[trial.number] in states]

    def counts(self) -> dict[str, int]:
        counted = Counter(self.states.values())
        return {state: counted[state] for state in STATES}

    def headline(self) -> str:
        goals = [f"{way.name.lower()} {short(name)}" for way, name in zip(self.directions, self.metrics, strict=True)]
        counts = ", ".join(f"{count} {state}" for state, count in self.counts().items() if count)
        return f"Goal: {', '.join(goals)}. Trials: {counts or 'none yet'}."

    def failures(self) -> dict[str, list[int]]:
        """Return the failed trials by cause, commonest first. Causes that differ only in place or numbers are one."""
        wording: dict[str, str] = {}
        numbers: dict[str, list[int]] = {}
        for trial in self.having("failed"):
            cause = cause_of(trial)
            numbers.setdefault(wording.setdefault(re.sub(r"\d[\d.]*", "", cause), cause), []).append(trial.number)
        return dict(sorted(numbers.items(), key=lambda item: -len(item[1])))

    def ranked(self) -> list[FrozenTrial]:
        """Return the best trials, the other complete ones by score, those that got furthest, and then the rest."""
        sign = -1 if self.directions[0] == StudyDirection.MAXIMIZE else 1
        best = {trial.number for trial in self.best}

        def place(trial: FrozenTrial) -> tuple[bool, int, int, bool, float]:
            state = self.states[trial.number]
            scores = scores_of(trial)
            step = (trial.last_step or 0) if state in ("pruned", "paused") else 0
            score = sign * scores[0] if scores else 0
            return trial.number not in best, STATES.index(state), -step, not scores, score

        return sorted(self.trials, key=place)

    def table(self, trials: Sequence[FrozenTrial]) -> list[list[str]]:
        """Return a header, and a row for each of these trials."""
        names = sorted({name for trial in trials for name in values_of(trial)})
        best = {trial.number for trial in self.best}
        rows = [["trial", "state", *map(short, self.metrics), "step", "seconds", *map(short, names), ""]]
        for trial in trials:
            state = self.states[trial.number]
            values = values_of(trial)
            seconds = self.seconds_of(trial)
            scores = [short(score) for score in scores_of(trial)] or [""] * len(self.metrics)
            progress = ["" if number is None else f"{number:.0f}" for number in (step_of(trial), seconds)]
            cells = [short(values[name]) if name in values else "" for name in names]
            remark = "best" if trial.number in best else short(cause_of(trial), 70) if state == "failed" else ""
            rows.append([str(trial.number), state, *scores, *progress, *cells, remark])
        return rows

    def seconds_of(self, trial: FrozenTrial) -> float | None:
        end = datetime.now() if self.states[trial.number] == "running" else trial.datetime_complete
        return max(0.0, (end - trial.datetime_start).total_seconds()) if end and trial.datetime_start else None


def values_of(trial: FrozenTrial) -> dict[str, object]:
    """Return a trial's values, with those that it was queued with if it has not drawn them yet."""
    queued = {} if trial.state.is_finished() else trial.system_attrs.get("fixed_params", {})
    return {**queued, **trial.params}


def scores_of(trial: FrozenTrial) -> list[float]:
    """Return a trial's scores, or the last value that it reported if it has none."""
    if trial.values or trial.last_step is None or trial.state == TrialState.FAIL:
        return list(trial.values or ())
    last = trial.intermediate_values[trial.last_step]
    return [last] if last == last else []


def cause_of(trial: FrozenTrial) -> str:
    failure = masking.mask(str(trial.user_attrs.get("failure") or "No cause was recorded."))
    return _PLACE.sub("", failure).partition("\n")[0]
