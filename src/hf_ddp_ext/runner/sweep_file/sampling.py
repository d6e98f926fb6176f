"""A sweep file's method, distributions and early termination, in Optuna's terms."""

import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.runner.sweep_file.file import Hyperband, SweepFile, is_constant
from hf_ddp_ext.runner.sweep_file.parameters import Choices, Parameter, Stored
from hf_ddp_ext.search.coordinator.progress import quiet_optuna

_FIRST_SHOWN = 5
RANDOM_TRIALS = 10
"""With the method bayes, this many trials are drawn at random before the scores are used."""

Point = tuple[Stored, ...]


def distribution_of(parameter: Parameter) -> BaseDistribution:
    if isinstance(parameter, Choices):
        return CategoricalDistribution(parameter.stored)
    low = parameter.low
    high = parameter.high
    step = parameter.step
    if isinstance(step, int):  # Optuna has no logarithmic scale with other steps
        return IntDistribution(int(low), int(high), log=parameter.is_log and step == 1, step=step)
    return FloatDistribution(low, high, log=parameter.is_log and step is None, step=step)


def suggest(trial: optuna.trial.BaseTrial, name: str, parameter: Parameter) -> Stored:
    kind = distribution_of(parameter)
    if isinstance(kind, IntDistribution):
        return trial.suggest_int(name, kind.low, kind.high, step=kind.step, log=kind.log)
    if isinstance(kind, FloatDistribution):
        return trial.suggest_float(name, kind.low, kind.high, step=kind.step, log=kind.log)
    assert isinstance(kind, CategoricalDistribution)
    return trial.suggest_categorical(name, kind.choices)


def values_of(file: SweepFile, stored: Callable[[str, Parameter], Stored]) -> dict[str, Value]:
    """Return the value of each flag, given a function that finds a searched one as the study holds it."""
    return {
        name: each.restore(each.at(0) if is_constant(each) else stored(name, each))  # type: ignore[arg-type]
        for name, each in file.parameters.items()
    }


def sampler_for(file: SweepFile, seed: int | None = None, trials: int = 0) -> optuna.samplers.BaseSampler:
    """Return the sampler of the file's method, for a study that has so many `trials` already."""
    if file.method == "bayes":
        return BayesSampler(file.searched, seed, trials)
    return GridSampler(file.searched) if file.method == "grid" else RandomSampler(file.searched, seed)


def first_values(file: SweepFile, seed: int | None) -> list[dict[str, Value]]:
    """Return the values of a new study's first trials."""
    with quiet_optuna():
        study = optuna.create_study(sampler=sampler_for(file, seed))
    count = study.sampler.trials_left(study) if isinstance(study.sampler, GridSampler) else _FIRST_SHOWN
    trials = (study.ask() for _ in range(min(count, file.run_cap or count, _FIRST_SHOWN)))
    return [values_of(file, partial(suggest, trial)) for trial in trials]


def is_on_grid(parameter: Parameter, stored: Stored) -> bool:
    """Tell whether a value within the bounds is also one of the steps."""
    return parameter.restore(stored) == stored or isinstance(parameter, Choices)  # type: ignore[arg-type]


def pruner_for(file: SweepFile) -> optuna.pruners.BasePruner:
    return HyperbandPruner(file.hyperband) if file.hyperband else optuna.pruners.NopPruner()


class RandomSampler(optuna.samplers.RandomSampler):
    """Draws from the file's distributions, most of which Optuna does not have."""

    def __init__(self, parameters: Mapping[str, Parameter], seed: int | None) -> None:
        super().__init__()
        self._parameters = parameters
        self._seed = seed

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, name: str, _: BaseDistribution) -> Stored:
        """Draw one value. With a seed, a trial's values do not depend on which trial asked first."""
        seed = None if self._seed is None else f"{self._seed} {trial.number} {name}"
        return self._parameters[name].draw(random.Random(seed))


class BayesSampler(optuna.samplers.TPESampler):
    """Optuna's TPE, whose first trials come from the file's distributions."""

    def __init__(self, parameters: Mapping[str, Parameter], seed: int | None, trials: int) -> None:
        super().__init__(n_startup_trials=RANDOM_TRIALS, seed=None if seed is None else (seed + trials) % 2**32)
        self._first = RandomSampler(parameters, seed)

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, name: str, kind: BaseDistribution) -> object:
        scored = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))
        if len(scored) < RANDOM_TRIALS:
            return self._first.sample_independent(study, trial, name, kind)
        return super().sample_independent(study, trial, name, kind)


class GridSampler(optuna.samplers.RandomSampler):
    """Gives each trial the first point that no other has. Optuna's own grid would list all its points in memory."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        super().__init__()
        self._parameters = parameters
        self._given: dict[int, dict[str, Stored]] = {}
        """The points of this job's trials, which the study holds only once a trial has asked for them."""

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        point = self._free_point(study, trial.number) or next(self._points())
        self._given[trial.number] = dict(zip(self._parameters, point, strict=True))

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, name: str, _: BaseDistribution) -> Stored:
        if trial.number not in self._given:  # it was taken over from another job
            self.before_trial(study, trial)
        return self._given[trial.number][name]

    def trials_left(self, study: optuna.Study) -> int:
        """Count the queued trials and the free points, by which the coordinator knows when the search is over."""
        queued = len(study.get_trials(deepcopy=False, states=[TrialState.WAITING]))
        if self._free_point(study) is None:
            return queued
        size = math.prod(each.size or 1 for each in self._parameters.values())
        taken = sum(not is_false_start for is_false_start, _ in self._tried(study).values())
        return min(queued + max(1, size - taken), sys.maxsize)

    def _free_point(self, study: optuna.Study, asking: int | None = None) -> Point | None:
        """Return the next point. One that had a false start comes last, so that it cannot block the rest."""
        tried = self._tried(study, asking)
        again = [point for point, (is_false_start, _) in tried.items() if is_false_start]
        new = (point for point in self._points() if point not in tried)
        return next(new, min(again, key=tried.__getitem__, default=None))

    def _tried(self, study: optuna.Study, asking: int | None = None) -> dict[Point, tuple[bool, int]]:
        """For each point of the grid that a trial has, tell whether its last one was a false start, and its number."""
        forgiven = set(SweepRecord.of(study).false_starts)
        tried = {}
        for trial in study.get_trials(deepcopy=False):
            values = self._given.get(trial.number, {}) | trial.system_attrs.get("fixed_params", {}) | trial.params
            known = [name in values and each.holds(values[name]) for name, each in self._parameters.items()]
            if trial.number != asking and all(known):
                point = tuple(
                    values[name] if isinstance(each, Choices) else each.restore(values[name])
                    for name, each in self._parameters.items()
                )
                tried[point] = (trial.number in forgiven, trial.number)
        return tried

    def _points(self) -> Iterator[Point]:
        """Count through the grid as an odometer does. itertools.product would first copy each range."""
        parameters = list(self._parameters.values())
        digits = [0] * len(parameters)
        while True:
            yield tuple(each.at(digit) for each, digit in zip(parameters, digits, strict=True))
            for place in reversed(range(len(digits))):
                digits[place] = (digits[place] + 1) % (parameters[place].size or 1)
                if digits[place]:
                    break
            else:
                return


class HyperbandPruner(optuna.pruners.BasePruner):
    """At each band, keeps the best 1/eta of the trials. Bands count loggings of the metric, and not steps."""

    def __init__(self, settings: Hyperband) -> None:
        self._settings = settings

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        band = len(trial.intermediate_values)
        if band not in self._settings.bands:
            return False
        sign = 1 if study.direction.name == "MINIMIZE" else -1
        others = [each for each in study.get_trials(deepcopy=False) if len(each.intermediate_values) >= band]
        scores = sorted(self._score(each, band, sign) for each in others)
        return self._score(trial, band, sign) > scores[max(1, int(len(scores) / self._settings.eta)) - 1]

    def _score(self, trial: FrozenTrial, band: int, sign: int) -> float:
        """Unless the file says `strict`, a trial is judged by its best value so far."""
        values = [sign * value for _, value in sorted(trial.intermediate_values.items())[:band]]
        values = [math.inf if math.isnan(value) else value for value in values]
        return values[-1] if self._settings.is_strict else min(values)
