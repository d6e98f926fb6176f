"""The trial that every rank holds. Its calls are answered by the coordinator's real one."""

import datetime
from collections.abc import Iterator, Sequence
from typing import Any

import optuna

from hf_ddp_ext.search.messages import Finding, RungReached, StudyCall, TrialCall, Verdict
from hf_ddp_ext.search.rpc import Caller


class SharedTrial(optuna.Trial):
    """No call is collective, so any may be made on some ranks only. The same question gets the same answer."""

    def __init__(self, number: int, client: Caller, is_leader: bool) -> None:
        self._number = number
        self.client = client
        self.is_leader = is_leader
        self._last_report: int | None = None
        self._asked_since = 0
        self.study: Any = SharedStudy(client)
        self.storage: Any = _TrialStorage(self)
        self._trial_id = number
        self.names_read: set[str] = set()

    def _ask(self, method: str, *args: object, **kwargs: object) -> Any:
        return self.client.call(TrialCall(self._number, method, args, kwargs))

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        self.names_read.add(name)
        return float(self._ask("suggest_float", name, low, high, step=step, log=log))

    def suggest_int(self, name: str, low: int, high: int, step: int = 1, log: bool = False) -> int:
        self.names_read.add(name)
        return int(self._ask("suggest_int", name, low, high, step=step, log=log))

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        self.names_read.add(name)
        return list(choices)[self._ask("choose", name, list(choices))]

    def suggest_uniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high)

    def suggest_loguniform(self, name: str, low: float, high: float) -> float:
        return self.suggest_float(name, low, high, log=True)

    def suggest_discrete_uniform(self, name: str, low: float, high: float, q: float) -> float:
        return self.suggest_float(name, low, high, step=q)

    def report(self, value: float, step: int) -> None:
        """If ranks report different values for a step, the study keeps that of the group's rank 0."""
        self._ask("report", float(value), int(step), is_leader=self.is_leader)
        self._last_report = int(step)
        self._asked_since = 0

    def should_prune(self) -> bool:
        self._asked_since += 1
        return bool(self._ask("should_prune", self._last_report, self._asked_since))

    def report_and_judge(self, value: float, step: int) -> bool:
        """Report and ask the pruner in one request, which one rank makes for its group."""
        return bool(self._ask("report_and_judge", float(value), step))

    def reach_rung(self, report: RungReached) -> Verdict:
        verdict: Verdict = self.client.call(report)
        return verdict

    def tell(self, finding: Finding) -> None:
        self.client.call(finding)

    def may_win(self, values: list[float], root: str) -> bool:
        return bool(self._ask("may_win", values, root))

    def note(self, **facts: object) -> None:
        """Set fields of the trial's `TrialRecord`."""
        self._ask("note", **facts)

    def note_step(self, step: int, last: int) -> None:
        self._ask("note_step", step, last)

    def claim_folder(self, name: str, root: str | None) -> bool:
        return bool(self._ask("claim_folder", name, root))

    def step_unit(self, steps_per_epoch: int) -> int:
        return int(self._ask("step_unit", steps_per_epoch))

    def set_user_attr(self, key: str, value: object) -> None:
        self._ask("set_user_attr", key, value, self.is_leader)

    def set_system_attr(self, key: str, value: object) -> None:
        self._ask("set_system_attr", key, value)

    def set_constraint(self, key: str, value: float) -> None:
        self._ask("set_constraint", key, value)

    @property
    def params(self) -> dict[str, Any]:
        return _WatchedInBulk(self._ask("params"), self.names_read)

    def drawn(self) -> dict[str, Any]:
        """Return the values so far, without counting them as read."""
        return dict(self._ask("params"))

    @property
    def distributions(self) -> dict[str, Any]:
        return dict(self._ask("distributions"))

    @property
    def user_attrs(self) -> dict[str, Any]:
        return dict(self._ask("user_attrs"))

    @property
    def system_attrs(self) -> dict[str, Any]:
        return dict(self._ask("system_attrs"))

    @property
    def constraints(self) -> dict[str, float]:
        return dict(self._ask("constraints"))

    @property
    def datetime_start(self) -> datetime.datetime | None:
        started: datetime.datetime | None = self._ask("datetime_start")
        return started

    @property
    def number(self) -> int:
        return self._number


class _TrialStorage:
    """The part of a storage that `optuna.artifacts` uses."""

    def __init__(self, trial: SharedTrial) -> None:
        self._trial = trial

    def set_trial_system_attr(self, trial_id: int, key: str, value: object) -> None:
        self._trial.set_system_attr(key, value)

    def get_trial_system_attrs(self, trial_id: int) -> dict[str, Any]:
        return self._trial.system_attrs


class SharedStudy:
    """`trial.study`: attributes and methods of the coordinator's study."""

    def __init__(self, client: Caller) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_client":
            raise AttributeError(name)
        if callable(getattr(optuna.Study, name, None)):
            return lambda *args, **kwargs: self._client.call(StudyCall(name, args, kwargs))
        return self._client.call(StudyCall(name))


class Watched(dict[str, Any]):
    """Notes which values are read by name, to tell a key that the user's code uses from a misspelt argument."""

    def __init__(self, values: Any = (), read: set[str] | None = None) -> None:
        super().__init__(values)
        self._read = set() if read is None else read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(dict.items(self)),)


class _WatchedInBulk(Watched):
    """It also takes all values for read when they are listed, as by `Model(**trial.params)`."""

    def __iter__(self) -> Iterator[str]:
        self._read.update(super().keys())
        return super().__iter__()

    def items(self) -> Any:
        self._read.update(super().keys())
        return super().items()
