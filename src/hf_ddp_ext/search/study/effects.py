"""Finding the values that change nothing, by comparing trials that were given different ones.

The same rates or the same weights are proof, and stop the search. The same scores are only a hint. What one trial can
show by itself, that nothing reads a value, is found by `trials/checks/unused_fields.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord

_ENOUGH_VALUES = 3
_FEWEST_FOR_A_TREND = 15


@dataclass
class OwnRates:
    """A trial's optimizer has other rates than the one that was drawn. It may have derived them from it."""

    name: str
    drawn: float
    rates: list[float]
    is_unread: bool
    """The training has ended, and nothing has read the rate from the arguments."""


def refuse_same_rates(new: OwnRates, earlier: Sequence[OwnRates]) -> None:
    """Refuse a search in which two drawn rates have given the same optimizer."""
    if any(each.is_unread and each.rates == new.rates and each.drawn != new.drawn for each in earlier):
        raise SearchRefused(
            f"The search draws {new.name!r} for learning_rate, but the optimizer has the rates {new.rates} "
            "whatever is drawn, so it changes nothing. Build the optimizer with the rate that was drawn."
        )


def refuse_same_weights(choices: Mapping[str, int], study: optuna.Study, ended: FrozenTrial | None) -> None:
    """Refuse a search whose trials all end with the same weights and score.

    As a callback, with the trial that has `ended`, it waits until each name has had three values, or all its `choices`.
    """
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED])
    endings = {(trial.state, TrialRecord.of(trial).weights, trial.value) for trial in trials}
    if len(endings) != 1 or trials[0].state != TrialState.COMPLETE or TrialRecord.of(trials[0]).weights is None:
        return
    tried = {name: len({repr(trial.params[name]) for trial in having}) for name, having in _by_name(trials).items()}
    varied = [name for name, count in tried.items() if count > 1]
    is_too_early = ended and any(count < choices.get(name, _ENOUGH_VALUES) for name, count in tried.items())
    if varied and not is_too_early:
        message = (
            f"All {len(trials)} trials have ended with the same weights and score, so {', '.join(varied)} changed "
            "nothing, and there is no winner. Look for where the script overrides that, as with an optimizer of its "
            "own."
        )
        StudyRecord.update(study, no_winner=message)
        raise SearchRefused(message)


def hints(complete: Sequence[FrozenTrial]) -> list[str]:
    """Return a line with the names of which the scores show no effect, if there are any."""
    idle = [name for name, having in _by_name(complete).items() if _makes_no_difference(name, having)]
    return [f"The scores show no effect of {', '.join(idle)}."] if idle else []


def _by_name(trials: Sequence[FrozenTrial]) -> dict[str, list[FrozenTrial]]:
    """Return, for each searched name, the trials that have it."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    return {name: [trial for trial in trials if name in trial.params] for name in names}


def _makes_no_difference(name: str, trials: Sequence[FrozenTrial]) -> bool:
    """Go by the trials that differ in nothing else. Where there are none, test whether its values rank the scores."""
    alike: dict[str, list[FrozenTrial]] = {}
    for trial in trials:
        alike.setdefault(
            str(sorted((key, str(value)) for key, value in trial.params.items() if key != name)), []
        ).append(trial)
    pairs = [pair for each in alike.values() for pair in combinations(each[:30], 2)]
    if pairs := [(one, other) for one, other in pairs if one.params[name] != other.params[name]]:
        return all(one.value == other.value for one, other in pairs)
    groups = _scores_by_value(name, trials)
    if len(trials) < _FEWEST_FOR_A_TREND or len(groups) < 2 or len({trial.value for trial in trials}) < 2:
        return False
    from scipy import stats

    return bool(stats.kruskal(*groups).pvalue > 0.5)


def _scores_by_value(name: str, trials: Sequence[FrozenTrial]) -> list[list[float]]:
    """Group the scores by choice, or into the lowest, middle and highest third of the values."""
    groups: dict[object, list[float]] = {}
    is_choice = any(isinstance(trial.distributions[name], CategoricalDistribution) for trial in trials)
    ordered = trials if is_choice else sorted(trials, key=lambda trial: trial.params[name])
    for index, trial in enumerate(ordered):
        groups.setdefault(str(trial.params[name]) if is_choice else 3 * index // len(trials), []).append(
            trial.values[0]
        )
    return list(groups.values())
