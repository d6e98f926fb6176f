"""The direction of a search that was given none, on the coordinator.

Optuna wants a direction when a study is created, but the metrics' names are known only after the first evaluation. So
such a study starts out minimizing, and is turned before any two scores have been compared.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace

import optuna
from optuna.trial import TrialState

from hf_ddp_ext.errors import StudyRefused
from hf_ddp_ext.log import logger
from hf_ddp_ext.search import compat, goals
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.options import Options, directions_of
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord

Recognizer = Callable[[float, Mapping[str, float]], Goal]
"""Returns the goal of a finished trial, from its score and its stored metrics."""
_ASK = "Pass direction='maximize' or direction='minimize' (to hf_ddp_ext.optimize or hyperparameter_search)."


def may_turn(study: optuna.Study) -> bool:
    """Tell whether nobody chose the study's direction, and no decision has depended on it."""
    if not StudyRecord.of(study).direction_is_assumed:
        return False
    for trial in study.get_trials(deepcopy=False):
        is_at_a_rung = TrialRecord.of(trial).scheduled and trial.intermediate_values and not trial.state.is_finished()
        if is_at_a_rung or trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
            return False
    return True


def _recognize(score: float, metrics: Mapping[str, float]) -> Goal:
    return goals.of_value(score, [[(goals.of_metric(name), value) for name, value in metrics.items()]])


class Direction:
    """Hears what the trials' scores are, says so once, and turns the study or refuses where they do not fit it."""

    def __init__(self, study: optuna.Study, options: Options, recognize: Recognizer | None, is_silent: bool) -> None:
        self._is_silent = is_silent
        self._study = study
        self._has_scheduler = options.scheduler is not None
        is_chosen_study = options.study is not None and directions_of(study) != ["minimize"]
        self._is_given = options.has_direction or is_chosen_study
        self._score = self._earlier_score(recognize or _recognize)
        self._watched: Goal | None = None
        self._is_settled = False
        self.misleads_pruner = False
        """The metric that is reported goes the other way than the score, so the pruner would stop the best trials."""
        if self._score:
            self._follow(self._score)

    def _earlier_score(self, recognize: Recognizer) -> Goal | None:
        complete = self._study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        if not complete or len(self._study.directions) > 1:
            return None
        if recorded := StudyRecord.of(self._study).score:
            return Goal(**recorded)
        for trial in complete:
            stored = trial.user_attrs.get("metrics")
            metrics = stored.items() if isinstance(stored, dict) else ()
            numbers = {name: value for name, value in metrics if isinstance(value, float)}
            if numbers and (goal := recognize(trial.values[0], numbers)).is_sure:
                return goal
        return None

    def hear(self, goal: Goal) -> None:
        if not goal.is_score:
            self._watched = goal
            self._compare()
            if self._score is None and (goal.higher_is_better is not None or goal.conflict):
                self._follow(goal)
        elif goal.is_sure and not self._is_settled:
            if self._watched and goal.higher_is_better is None and not goal.conflict:
                goal = replace(goal, higher_is_better=self._watched.higher_is_better)
            self._score = goal
            self._is_settled = True
            self._compare()
            self._follow(goal)
            StudyRecord.update(self._study, score=asdict(goal))
            self._announce(goal)

    def _follow(self, goal: Goal) -> None:
        study = self._study
        if self._is_given:
            return
        if goal.conflict:
            raise StudyRefused(f"{goal.conflict} {_ASK}")
        wanted = "maximize" if goal.higher_is_better else "minimize"
        (stored,) = directions_of(study)
        if wanted == stored:
            return
        # Another job on the same study may have turned it since this one opened it.
        if may_turn(study) or StudyRecord.of(study).turned_to == wanted:
            if not compat.set_direction(study, wanted):
                raise StudyRefused(
                    f"Higher is better for {goal.name}, but this kind of storage cannot change a study's direction. "
                    "Pass direction='maximize', and another study_name."
                )
            StudyRecord.update(study, turned_to=wanted)
            return
        raise StudyRefused(
            f"The study {study.study_name!r} has the direction {stored!r}, but with no direction given, {goal.name} "
            f"would be {wanted}d. Pass direction={stored!r} if that is meant, or direction={wanted!r} with a new study."
        )

    def _announce(self, goal: Goal) -> None:
        ways = ", ".join(f"{direction}s" for direction in directions_of(self._study))
        is_guess = not self._is_given and goal.higher_is_better is None
        hint = " If higher is better, pass direction='maximize'." if is_guess else ""
        if not self._is_silent:
            logger.info(f"The search {ways} {goal.name}.{hint}")

    def _compare(self) -> None:
        score = self._score
        watched = self._watched
        if not score or not watched or self.misleads_pruner:
            return
        if {score.higher_is_better, watched.higher_is_better} != {True, False}:
            return
        problem = f"PruningCallback watches {watched.name}, which goes the other way than the score, {score.name}."
        remedy = "Let it watch the metric that the objective returns."
        if self._has_scheduler:
            raise StudyRefused(f"{problem} The scheduler would promote the worst trials. {remedy}")
        self.misleads_pruner = True
        logger.warning(f"{problem} No trial is pruned by it. {remedy}")
