"""The values that the user's arguments already have, as the first trial of a scheduled search."""

from contextlib import suppress

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from transformers import TrainingArguments

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.worker.replay_trial import ReplayTrial
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trials.objective import Space


def values_in(space: Space, args: TrainingArguments) -> dict[str, object]:
    """Return the values, by their names in the study, for which `space` gives what the arguments have now."""
    found: dict[str, object] = {}
    # A space that needs a real study cannot be probed, and one that is faulty will say so in the first trial.
    with suppress(Exception), RandomState.preserved():
        for _ in range(3):  # a value may open another branch of the space, and the last round only checks
            before = found
            found = _values_on_branch(space, args, ReplayTrial(before))
            if found == before:
                return found
        return {name: value for name, value in found.items() if name in before and before[name] == value}
    return {}


def _values_on_branch(space: Space, args: TrainingArguments, probe: ReplayTrial) -> dict[str, object]:
    """Return the arguments' values for the names that `space` draws from `probe` and returns unchanged."""
    drawn = space(probe)
    found = {}
    for name, answer in probe.answers.items():
        keys = [name] if name in drawn else [key for key, value in drawn.items() if value is answer]
        if len(keys) == 1 and drawn[keys[0]] is answer and hasattr(args, keys[0]):
            with suppress(ValueError):
                found[name] = _as_member(probe.ranges[name], getattr(args, keys[0]))
    return found


def _as_member(distribution: BaseDistribution, value: object) -> object:
    """Return the distribution's own form of a value. Raise ValueError if the value lies outside."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[distribution.choices.index(value)]
    if isinstance(value, bool) or not isinstance(value, int | float) or not compat.contains(distribution, value):
        raise ValueError(f"{value!r} lies outside {distribution}.")
    return int(value) if isinstance(distribution, IntDistribution) else float(value)
