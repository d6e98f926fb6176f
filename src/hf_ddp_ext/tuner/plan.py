"""What a search is handed in order to choose its trials, and the plan of `tune` and `compare`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from hf_ddp_ext.log import logger
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.metric import Metric
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study.describe import listed
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord
from hf_ddp_ext.trials.scoring.score_messages import Measures
from hf_ddp_ext.tuner import ladder
from hf_ddp_ext.tuner.budget import Budget
from hf_ddp_ext.tuner.outcomes import Outcome, Point, State, Values
from hf_ddp_ext.tuner.reruns import Contest, Side
from hf_ddp_ext.tuner.tuner import Tuner
from hf_ddp_ext.tuner.verdict import Question, Verdict

SIDES = ("first", "second")
_SIDE = "side"


@dataclass
class Assignment:
    """What one run is to train with."""

    values: Mapping[str, Any]
    script: int = 0
    request: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its `ScoreRequest` that differ from the usual."""
    folder: str | None = None


class Plan(Protocol):
    """Chooses the trials of a command. Only `assign` is called on all ranks, and the rest on rank 0."""

    def describe(self) -> list[str]:
        """Return the lines that tell the user of the plan."""

    def first_trials(self) -> list[Assignment]:
        """Return the first few trials of a new study, for a dry run."""

    def arrange(self, study: optuna.Study, options: Options, context: SearchContext) -> int | None:
        """Give the search its sampler, pruner and limits. Return how many trials it may run, if that is known."""

    def assign(self, trial: optuna.Trial) -> Assignment:
        """Draw a trial's values."""

    def conclude(self, study: optuna.Study) -> Contest | str:
        """Return the user's own values and the best ones, or else why there is no result."""

    def remarks(self, study: optuna.Study) -> list[str]:
        """Return what else the user should know at the end."""


class TunerPlan(optuna.pruners.BasePruner):
    """One tuner for `tune`, or one for each side of `compare`. `constants` are what each script is always given."""

    def __init__(
        self,
        tuners: Sequence[Tuner],
        constants: Sequence[Mapping[str, Any]],
        metric: Metric,
        budget: Budget,
        may_cut: bool,
    ) -> None:
        self._tuners = tuners
        self._constants = constants
        self._metric = metric
        self._budget = budget
        self._may_cut = may_cut
        self._first_trial = 0
        self._has_told_time = False

    def describe(self) -> list[str]:
        start = self._tuners[0].start
        stages = ["one run of each side"] if len(self._tuners) > 1 else [f"your own {listed(start.rates)}"]
        stages += [f"rates {ladder.STEP} times apart"] if start.rates else []
        stages += ["a few other values"] if start.others else []
        stages += ["a verdict from fresh seeds", *(["the final run"] if self._budget.has_final_run else [])]
        most = f" That takes at most {self._budget.trainings:g} trainings." if self._budget.trainings < math.inf else ""
        return [f"The plan is to {self._metric.goal} {self._metric.name}: {', then '.join(stages)}.{most}"]

    def first_trials(self) -> list[Assignment]:
        found = []
        for place, tuner in enumerate(self._tuners):
            outcomes: list[Outcome] = []
            while len(outcomes) < 3 and (values := tuner.next_values(outcomes, None, lambda *costs: True)) is not None:
                outcomes.append(Outcome(values, "running"))
            found += [self._assignment(place, each.values) for each in outcomes]
        return found

    def arrange(self, study: optuna.Study, options: Options, context: SearchContext) -> int | None:
        study.pruner = self
        context.plan = self._plan
        self._first_trial = len(study.get_trials(deepcopy=False))
        if len(self._tuners) == 1:
            StudyRecord.update(study, baseline=self._tuners[0].own)
        return int(min(self._budget.trainings, 100) - self._budget.ending(1))

    def assign(self, trial: optuna.Trial) -> Assignment:
        values: Values = {}
        given = dict(trial.system_attrs["fixed_params"])  # type: ignore[attr-defined]
        place = SIDES.index(trial.suggest_categorical(_SIDE, SIDES)) if given.pop(_SIDE, None) else 0
        for name, value in given.items():
            if isinstance(value, str):
                values[name] = trial.suggest_categorical(name, [value])
            elif name in self._tuners[place].own:
                values[name] = trial.suggest_float(name, 1e-12, 1e4, log=True)
            else:
                values[name] = (trial.suggest_int if isinstance(value, int) else trial.suggest_float)(name, 0, 10**9)
        return self._assignment(place, values)

    def _assignment(self, place: int, values: Values) -> Assignment:
        tuner = self._tuners[place]
        is_own = values == tuner.own
        looks = self._may_cut and bool(tuner.own)
        request = {"watches_weights": True, "looks_early": looks, "wants_untrained": looks and is_own}
        return Assignment({**self._constants[place], **({} if is_own else values)}, place, request)

    # From the study to plain numbers.

    def _trials(self, study: optuna.Study, place: int) -> list[FrozenTrial]:
        """Return one side's trials, less those that failed in an earlier command, which this one tries again."""
        side = SIDES[place] if len(self._tuners) > 1 else None
        return [
            trial
            for trial in study.get_trials(deepcopy=False)
            if trial.system_attrs.get("fixed_params", {}).get(_SIDE) == side
            and not TrialRecord.of(trial).replaced
            and not (trial.number < self._first_trial and _state_of(trial) == "failed")
        ]

    def _outcome(self, trial: FrozenTrial) -> Outcome:
        record = TrialRecord.of(trial)
        measures = Measures(**record.measures)
        sign = self._metric.sign
        values = {name: value for name, value in trial.system_attrs.get("fixed_params", {}).items() if name != _SIDE}
        outcome = Outcome(values, _state_of(trial), rows=[sign * row for row in measures.rows or ()])
        outcome.curve = [
            Point(share or 0, math.inf if score is None else sign * score, loss)
            for share, score, loss in measures.curve
        ]
        if outcome.state == "complete":
            outcome.score = sign * trial.values[0]
            outcome.loss = measures.loss if self._may_cut else None
            outcome.seconds = trial.duration.total_seconds() if trial.duration else 0.0
        elif outcome.state != "running":
            outcome.share = record.progress[0] / record.progress[1] if record.progress else 0.0
        return outcome

    def _read(self, study: optuna.Study, place: int) -> tuple[list[Outcome], Outcome | None]:
        """Return the outcomes of one side's trials, and that of its untrained model."""
        trials = self._trials(study, place)
        sign = self._metric.sign
        untrained = None
        for measures in (Measures(**TrialRecord.of(trial).measures) for trial in trials):
            if measures.untrained is not None:
                rows = [sign * row for row in measures.untrained_rows]
                untrained = Outcome(score=sign * measures.untrained, loss=measures.untrained_loss, rows=rows)
        return [self._outcome(trial) for trial in trials], untrained

    def _spent(self, study: optuna.Study) -> float:
        """Return the cost of the trials so far, and note how long a training takes."""
        spent = 0.0
        for place, tuner in enumerate(self._tuners):
            for outcome in self._read(study, place)[0]:
                spent += outcome.share * tuner.length_of(outcome)
                self._budget.seconds_each = max(self._budget.seconds_each, outcome.seconds / tuner.length_of(outcome))
        return spent

    # Choosing trials.

    def _plan(self, study: optuna.Study) -> bool:
        budget = self._budget
        spent = self._spent(study)
        self._tell_time(spent)

        def affords(length: float, winner: float, is_essential: bool) -> bool:
            return budget.allows(spent, length + budget.ending(1 if is_essential else 2, winner))

        sides = [(place, *self._read(study, place)) for place in range(len(self._tuners))]
        for place, outcomes, untrained in sorted(sides, key=lambda side: len(side[1])):
            values = self._tuners[place].next_values(outcomes, untrained, affords)
            if values is not None and budget.seconds_left > 0:
                study.enqueue_trial({**({_SIDE: SIDES[place]} if len(sides) > 1 else {}), **values})
                return True
        return False

    def _tell_time(self, spent: float) -> None:
        budget = self._budget
        if budget.seconds_each and not self._has_told_time and not self._first_trial:
            self._has_told_time = True
            rest = min((budget.trainings - spent) * budget.seconds_each, budget.seconds_left)
            most = f", so the rest should take at most {tqdm.format_interval(rest)}" if 0 < rest < math.inf else ""
            logger.info(f"One training took {tqdm.format_interval(budget.seconds_each)}{most}.")

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        stored = study.get_trials(deepcopy=False)[trial.number]
        place = SIDES.index(stored.params.get(_SIDE, SIDES[0]))
        return self._tuners[place].should_cut(self._outcome(stored), *self._read(study, place))

    # The end.

    def conclude(self, study: optuna.Study) -> Contest | str:
        baselines, choices = [], []
        for place, tuner in enumerate(self._tuners):
            outcomes, untrained = self._read(study, place)
            baseline = tuner.baseline(outcomes)
            whose = f"The {SIDES[place]} side" if len(self._tuners) > 1 else "The script"
            if baseline is None or baseline.state in ("failed", "running"):
                return f"{whose} has not run to its end with its own values, so there is no verdict."
            trials = dict(zip(map(id, outcomes), self._trials(study, place), strict=True))
            choice = tuner.choice(outcomes, untrained) or baseline
            baselines.append(self._side("baseline", place, baseline, trials[id(baseline)]))
            choices.append(self._side(SIDES[place], place, choice, trials[id(choice)]))
        rows = max(Measures(**TrialRecord.of(trial).measures).row_count for trial in study.get_trials(deepcopy=False))
        question = Question(self._metric.name, 1, self._budget.most_seeds, rows)
        if len(choices) > 1:
            question.subject, question.reference, question.advice = "The second side is", "the first", ""
            return Contest(choices[0], choices[1], question, self._spent(study))
        choices[0].name = "best"
        question.others = sum(each.state != "failed" and each.values != tuner.own for each in outcomes)
        contest = Contest(baselines[0], choices[0], question, self._spent(study))
        if tuner.has_learnt_nothing(outcomes, untrained):
            sentence = (
                f"No rate has learnt anything: none did clearly better in {self._metric.name} than the untrained "
                "model. Check the labels, which weights are trained, and whether the training is long enough."
            )
            contest.settled = Verdict("no_difference", sentence)
        elif choice is baseline and question.others:
            clearly = " by more than the noise" if any(each.score < baseline.score for each in outcomes) else ""
            contest.settled = Verdict("no_difference", f"No other value did better{clearly}, so keep your values.")
        elif choice is baseline:
            contest.settled = Verdict("no_difference", "No other value could be tried, so nothing is known of them.")
        return contest

    def _side(self, name: str, place: int, outcome: Outcome, trial: FrozenTrial) -> Side:
        tuner = self._tuners[place]
        given = self._assignment(place, outcome.values).values
        own = tuner.own | {tuner.start.names.get(field, field): value for field, value in tuner.start.others.items()}
        return Side(name, given, trial, place, tuner.length_of(outcome), own)

    def remarks(self, study: optuna.Study) -> list[str]:
        if not self._tuners[0].own:
            return []
        sides = [(tuner, *self._read(study, place)) for place, tuner in enumerate(self._tuners)]
        if any(tuner.has_more(outcomes, untrained) for tuner, outcomes, untrained in sides):
            has_room = self._spent(study) + 1 + self._budget.ending(2) <= self._budget.trainings
            limit = "timeout" if has_room and self._budget.deadline < math.inf else "budget"
            return [f"The search stopped with values left to try, because of its {limit}. A larger one may do better."]
        others = " and no other change gained more than the noise" if self._tuners[0].start.others else ""
        return [f"The search stopped because the rates around the best one did no better{others}."]


def _state_of(trial: FrozenTrial) -> State:
    if TrialRecord.of(trial).measures.get("has_diverged"):
        return "diverged"
    states: dict[TrialState, State] = {
        TrialState.COMPLETE: "complete",
        TrialState.PRUNED: "cut",
        TrialState.FAIL: "failed",
    }
    return states.get(trial.state, "running")
