"""A finished trial's values, offered again to the code that once drew them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study import choices

T = TypeVar("T")


class ReplayTrial(optuna.trial.FixedTrial, optuna.Trial):
    """Answers with given values, and looks as the real trial did, also to `isinstance`.

    Unlike FixedTrial, it knows a tuple that was stored as a list, and survives a space that has grown.
    """

    def __init__(self, values: Mapping[str, object], number: int = 0) -> None:
        super().__init__(dict(values), number)
        self.values: dict[str, Any] = dict(values)
        self.answers: dict[str, object] = {}
        """What has been drawn so far."""
        self.ranges: dict[str, BaseDistribution] = {}
        self.names_read: set[str] = set()

    @classmethod
    def of(cls, study: optuna.Study, number: int, values: Mapping[str, object] | None = None) -> "ReplayTrial":
        """Replay one of a study's trials, with a copy of the study as it was then, for code that looks for repeats."""
        copied = compat.StudyCopy.of(study)
        real = copied.trials[number]
        trial = cls(real.params if values is None else values, number)
        trial.study = replace(copied, trials=copied.trials[:number]).open()
        trial.user_attrs.update(real.user_attrs)
        return trial

    @property
    def missing(self) -> dict[str, object]:
        """The names that the real trial never drew, with the value that was given in their place."""
        return {name: answer for name, answer in self.answers.items() if name not in self.values}

    def _answer(self, name: str, distribution: BaseDistribution, value: T) -> T:
        self.names_read.add(name)
        self.ranges[name] = distribution
        return self.answers.setdefault(name, value)  # type: ignore[return-value]

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        value: float = self.values.get(name, low * 1.0)
        return self._answer(name, FloatDistribution(low, high, log, step), value)

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        value: int = self.values.get(name, low)
        return self._answer(name, IntDistribution(low, high, log, step), value)

    def suggest_categorical(self, name: str, offered: Sequence[Any] = (), **named: Sequence[Any]) -> Any:  # type: ignore[override]
        offered = list(named.get("choices", offered))
        value = self.values.get(name, offered[0])
        index = choices.position(offered, value)
        return self._answer(name, CategoricalDistribution(offered), value if index is None else offered[index])

    @property
    def params(self) -> dict[str, Any]:
        self.names_read.update(self.answers)
        return dict(self.answers)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return dict(self.ranges)
