"""The director's side of `SharedTrial`."""

from typing import Any

import optuna

from hf_ddp_ext.search.ledger import Ledger


class ServedTrial:
    """Several ranks ask each question. The real trial hears it once, and all get that answer."""

    def __init__(self, trial: optuna.Trial, ledger: Ledger) -> None:
        self._trial, self._ledger = trial, ledger
        self._choices: dict[str, int] = {}
        self._reported: set[int] = set()
        self._verdicts: dict[tuple[int | None, int], bool] = {}

    def answer(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        part = getattr(self, method) if hasattr(ServedTrial, method) else getattr(self._trial, method)
        return part(*args, **kwargs) if callable(part) else part

    def choose(self, name: str, choices: list[Any]) -> int:
        """By position, so that each rank gets its own object."""
        if name not in self._choices:
            value = self._trial.suggest_categorical(name, choices)
            exact = [index for index, choice in enumerate(choices) if type(choice) is type(value) and choice == value]
            position = self._trial.distributions[name].to_internal_repr(value)
            self._choices[name] = exact[0] if exact else int(position)
        return self._choices[name]

    def report(self, value: float, step: int) -> None:
        if step not in self._reported:
            self._trial.report(value, step)
            self._reported.add(step)

    def should_prune(self, step: int | None, nth: int) -> bool:
        if (step, nth) not in self._verdicts:
            self._verdicts[step, nth] = self._trial.should_prune()
        return self._verdicts[step, nth]

    def report_and_judge(self, value: float, step: int) -> bool:
        self.report(value, step)
        return self._trial.should_prune()

    def note(self, facts: dict[str, Any]) -> None:
        self._ledger.note(self._trial, **facts)
