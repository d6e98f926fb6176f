"""The values that the user's arguments already have, as the first trial of a scheduled search."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from transformers import TrainingArguments

from hf_ddp_ext.search import compat
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trials.objective import Space

T = TypeVar("T")


class _Probe(optuna.trial.FixedTrial):
    """Answers with the given values, or else with some value of the range, and notes each range."""

    def __init__(self, values: Mapping[str, object]) -> None:
        super().__init__({})
        self.given = values
        self.ranges = dict[str, BaseDistribution]()
        self.answers = dict[str, object]()

    def _answer(self, name: str, distribution: BaseDistribution, fallback: T) -> T:
        self.ranges[name] = distribution
        return cast(T, self.answers.setdefault(name, self.given.get(name, fallback)))

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        return self._answer(name, FloatDistribution(low, high, log, step), high * 1.0)

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        return self._answer(name, IntDistribution(low, high, log, step), high)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        return self._answer(name, CategoricalDistribution(choices), choices[-1])

    @property
    def params(self) -> dict[str, object]:
        return dict(self.answers)


def values_in(space: Space, args: TrainingArguments) -> dict[str, object]:
    """Return the values, by their names in the study, for which `space` gives what the arguments have now."""
    found: dict[str, object] = {}
    # A space that needs a real study cannot be probed, and one that is faulty will say so in the first trial.
    with suppress(Exception), RandomState.preserved():
        for _ in range(3):  # a value may open another branch of the space, and the last round only checks
            probe = _Probe(found)
            before = found
            drawn = space(probe)
            found = {}
            for name, answer in probe.answers.items():
                keys = [name] if name in drawn else [key for key, value in drawn.items() if value is answer]
                if len(keys) == 1 and drawn[keys[0]] is answer and hasattr(args, keys[0]):
                    for value in _as_member(probe.ranges[name], getattr(args, keys[0])):
                        found[name] = value
            if found == before:
                return found
        return {name: value for name, value in found.items() if name in before and before[name] == value}
    return {}


def _as_member(distribution: BaseDistribution, value: object) -> Sequence[object]:
    """Return the distribution's own form of a value, or nothing if the value lies outside."""
    if isinstance(distribution, CategoricalDistribution):
        return [each for each in distribution.choices if each == value][:1]
    if isinstance(value, bool) or not isinstance(value, int | float) or not compat.contains(distribution, value):
        return []
    return [int(value) if isinstance(distribution, IntDistribution) else float(value)]
