"""A finished trial's values, offered again to the code that once drew them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import optuna

from hf_ddp_ext.search.study import choices

T = TypeVar("T")


class ReplayTrial(optuna.trial.FixedTrial):
    """Unlike FixedTrial, it knows a tuple that was stored as a list, and survives a space that has grown."""

    def __init__(self, params: Mapping[str, object], number: int, study: optuna.Study | None = None) -> None:
        super().__init__(dict(params), number)
        self.values = dict(params)
        self.study = study
        self.names_read: set[str] = set()
        self.missing: dict[str, object] = {}
        """Names that the trial never drew, with the value that was given in their place."""

    def _value(self, name: str, fallback: T) -> T:
        self.names_read.add(name)
        return self.values[name] if name in self.values else self.missing.setdefault(name, fallback)  # type: ignore[return-value]

    def suggest_float(self, name: str, low: float, high: float, **options: object) -> float:
        return self._value(name, low * 1.0)

    def suggest_int(self, name: str, low: int, high: int, *args: object, **options: object) -> int:
        return self._value(name, low)

    def suggest_categorical(self, name: str, offered: Sequence[Any] = (), **named: Sequence[Any]) -> Any:  # type: ignore[override]
        offered = list(named.get("choices", offered))
        value = self._value(name, offered[0])
        index = choices.position(offered, value)
        return value if index is None else offered[index]

    @property
    def params(self) -> dict[str, Any]:
        self.names_read.update(self.values)
        return self.values | self.missing
