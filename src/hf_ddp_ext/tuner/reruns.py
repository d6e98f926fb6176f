"""Training both sides of a verdict again on fresh seeds, until `verdict.judge` has enough."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.log import logger
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.trials.scoring.score_messages import Measures
from hf_ddp_ext.tuner import verdict
from hf_ddp_ext.tuner.budget import Budget
from hf_ddp_ext.tuner.outcomes import Outcome
from hf_ddp_ext.tuner.referee import ScoringRecord
from hf_ddp_ext.tuner.tuner import MOST_TRIES
from hf_ddp_ext.tuner.verdict import Question, Verdict

Run = dict[str, Any]


@dataclass
class Side:
    """One set of values in a verdict."""

    name: str
    """It is shown, and is part of its folders' names."""
    values: Mapping[str, Any]
    """What the script is given."""
    trial: FrozenTrial | None = None
    """The search's own run of it."""
    script: int = 0
    length: float = 1.0
    own_values: Mapping[str, Any] = field(default_factory=dict)
    """What the script has by itself, of the values that were searched."""

    @property
    def key(self) -> str:
        return str(self.trial.number) if self.trial else self.name


@dataclass
class Contest:
    """What a search has come to."""

    reference: Side
    candidate: Side
    question: Question
    spent: float = 0.0
    settled: Verdict | None = None
    """A verdict that needs no more runs."""


def run_of(trial: FrozenTrial) -> Run | None:
    """Return what a verdict needs of a finished trial, or None if it was not asked for its rows."""
    measures = Measures(**TrialRecord.of(trial).measures)
    if measures.has_diverged:
        return {"score": None, "rows": []}
    if trial.state != TrialState.COMPLETE or measures.rows is None:
        return None
    return {"score": trial.value, "rows": measures.rows, "metrics": trial.user_attrs.get("metrics", {})}


def runs_of(study: optuna.Study, side: Side) -> list[Run]:
    """Return a side's runs by seed, as far as none is missing. The first has the script's own seed."""
    stored = ScoringRecord.of(study).reruns
    runs: list[Run] = []
    first = side.trial and run_of(side.trial)
    while run := stored.get(f"{side.key}:{len(runs)}") or (None if runs else first):
        runs.append(run)
    return runs


class Reruns:
    """Chooses the verdict's runs, on rank 0. They are trials of a study in memory; the real one keeps their scores."""

    def __init__(self, study: optuna.Study, contest: Contest, metric: Metric, budget: Budget) -> None:
        self._study = study
        self._contest = contest
        self._sides = [contest.reference, contest.candidate]
        self._metric = metric
        self._budget = budget
        self._failures = Counter[tuple[int, int]]()
        self._granted = 0
        """How many runs of each side the budget has allowed."""
        self.failure: str | None = None

    def _outcomes(self, side: Side) -> list[Outcome]:
        sign = self._metric.sign
        return [
            Outcome(
                score=math.inf if run["score"] is None else sign * run["score"], rows=[sign * x for x in run["rows"]]
            )
            for run in runs_of(self._study, side)
        ]

    def judge(self) -> tuple[Verdict | None, int]:
        """Return the verdict of the fewest seeds that give one, or else how many runs each side needs next."""
        contest = self._contest
        reference, candidate = map(self._outcomes, self._sides)
        have = min(len(reference), len(candidate))
        for runs in range(1, have + 1):
            if found := verdict.judge(candidate[:runs], reference[:runs], contest.question):
                return found, runs
        wanted = max(2, have + 1)
        if wanted <= self._granted or self._fits(wanted, [len(reference), len(candidate)]):
            self._granted = wanted
            return None, wanted
        if not have:
            return verdict.judge([Outcome()], [Outcome()], contest.question, is_last=True), 0
        return verdict.judge(candidate[:have], reference[:have], contest.question, is_last=True), have

    def _fits(self, runs: int, counts: list[int]) -> bool:
        contest = self._contest
        spent = contest.spent + sum(
            max(0, count - 1) * side.length for side, count in zip(self._sides, counts, strict=True)
        )
        more = sum(max(0, runs - count) * side.length for side, count in zip(self._sides, counts, strict=True))
        return self._budget.allows(spent, more + self._budget.ending(0, contest.candidate.length))

    def plan(self, runs: optuna.Study) -> bool:
        found, wanted = self.judge()
        if found or self.failure:
            return False
        stored = ScoringRecord.of(self._study).reruns
        begun = [each.system_attrs["fixed_params"] for each in runs.get_trials(False, [TrialState.RUNNING])]
        for seed in range(wanted):
            for place, side in enumerate(self._sides):
                is_known = seed < len(runs_of(self._study, side)) or f"{side.key}:{seed}" in stored
                if not is_known and {"side": place, "seed": seed} not in begun:
                    runs.enqueue_trial({"side": place, "seed": seed})
                    return True
        return False

    def note(self, runs: optuna.Study, trial: FrozenTrial) -> None:
        """Record a run that has ended. It is an Optuna callback."""
        if TrialRecord.of(trial).replaced:
            return
        given = trial.system_attrs["fixed_params"]
        side, seed = self._sides[given["side"]], given["seed"]
        which = f"The {side.name} run on " + (f"fresh seed {seed}" if seed else "the script's own seed")
        if (run := run_of(trial)) is None:
            self._failures[given["side"], seed] += 1
            logger.warning(f"{which} failed. {trial.user_attrs.get('failure', '')}")
            if self._failures[given["side"], seed] >= MOST_TRIES:
                self.failure = f"{which} has failed {MOST_TRIES} times"
            return
        logger.info(f"{which} " + ("diverged." if run["score"] is None else f"scored {run['score']:.4g}."))
        ScoringRecord.update(self._study, reruns=ScoringRecord.of(self._study).reruns | {f"{side.key}:{seed}": run})
