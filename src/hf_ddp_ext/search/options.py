"""The options of a search, checked before any trial."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from hf_ddp_ext.log import nearest
from hf_ddp_ext.search import compat

_FOR_A_NEW_STUDY = ("storage", "sampler", "pruner", "study_name", "load_if_exists", "directions")


@dataclass
class Options:
    """What `optimize` and `hyperparameter_search` have in common. `docs/reference.md` describes each."""

    n_trials: int | None = None
    direction: str | Sequence[str] | None = None
    storage: Any = None
    sampler: optuna.samplers.BaseSampler | None = None
    pruner: optuna.pruners.BasePruner | None = None
    study_name: str | None = None
    load_if_exists: bool = False
    directions: Sequence[str] | None = None
    study: optuna.Study | None = None
    timeout: float | None = None
    trial_timeout: float | None = None
    n_jobs: int = 1
    catch: tuple[type[BaseException], ...] = ()
    callbacks: Iterable[Callable[[optuna.Study, FrozenTrial], None]] | None = None
    gc_after_trial: bool = False
    show_progress_bar: bool | None = None
    ranks_per_trial: int | None = None
    max_trials: int | None = None
    keep_checkpoints: str = "all"
    scheduler: str | None = None
    allow_changes: bool = False

    @classmethod
    def parse(cls, function: str, ranks: int, given: dict[str, Any]) -> "Options":
        known = [each.name for each in fields(cls)]
        for name in given:
            if name not in known:
                raise TypeError(f"{function} has no option {name!r}.{nearest(name, known)}")
        options = cls(**{name: _as_python(value) for name, value in given.items()})
        options._check_limits()
        options._check_objects()
        options._check_scheduler()
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        size = ranks if options.ranks_per_trial is None else options.ranks_per_trial
        if type(size) is not int or size not in divisors:
            listed = ", ".join(map(str, divisors))
            raise ValueError(f"ranks_per_trial={size!r} does not divide the job's {ranks} ranks. Use one of: {listed}.")
        return options

    @property
    def has_direction(self) -> bool:
        return bool(self.direction or self.directions)

    @property
    def wanted_directions(self) -> list[str]:
        given = self.directions or self.direction or "minimize"
        listed = given if isinstance(given, list | tuple) else [given]
        return [str(getattr(each, "name", each)).lower() for each in listed]

    def _check_limits(self) -> None:
        if self.n_jobs != 1:
            raise ValueError(
                f"n_jobs={self.n_jobs} would run trials in threads that share one process group. Use "
                "ranks_per_trial to run several trials at a time."
            )
        for name in ("n_trials", "max_trials"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 0):
                raise ValueError(f"{name} must be a whole number, 0 or more, or None; not {value!r}.")
        for name in ("timeout", "trial_timeout"):
            value = getattr(self, name)
            is_number = isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)
            if value is not None and not (is_number and (value > 0 or name == "timeout")):
                raise ValueError(f"{name} must be a number of seconds above 0, or None; not {value!r}.")
            setattr(self, name, None if value == math.inf else value)
        if self.keep_checkpoints not in ("all", "best"):
            raise ValueError(f"keep_checkpoints must be 'all' or 'best', not {self.keep_checkpoints!r}.")

    def _check_scheduler(self) -> None:
        if self.scheduler is None:
            return
        if self.scheduler != "halving":
            raise ValueError(f"scheduler must be 'halving' or None, not {self.scheduler!r}.")
        if self.pruner is not None and not isinstance(self.pruner, optuna.pruners.NopPruner):
            raise ValueError("scheduler='halving' decides by itself which trials to prune. Leave out pruner.")
        sampler = self.study.sampler if self.study else self.sampler
        if name := compat.learns_only_from_complete_trials(sampler):
            raise ValueError(
                f"{name} learns only from complete trials, and scheduler='halving' completes very few. Use TPESampler, "
                "which is the default, or CmaEsSampler(consider_pruned_trials=True), or leave the scheduler out."
            )
        if len(self.study.directions if self.study else self.wanted_directions) > 1:
            raise ValueError("scheduler='halving' ranks trials by one objective. Give one direction, or leave it out.")

    def _check_objects(self) -> None:
        catch: Any = self.catch or ()
        self.catch = tuple(catch) if isinstance(catch, Iterable) and not isinstance(catch, str) else (catch,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.catch):
            raise TypeError(f"catch takes exception classes, not {catch!r}.")
        for name, kind, example in (
            ("sampler", optuna.samplers.BaseSampler, "optuna.samplers.TPESampler()"),
            ("pruner", optuna.pruners.BasePruner, "optuna.pruners.MedianPruner()"),
            ("study", optuna.Study, "optuna.create_study()"),
        ):
            if (value := getattr(self, name)) is not None and not isinstance(value, kind):
                raise TypeError(f"{name} takes an object such as {example}, not {value!r}.")
        for name in ("load_if_exists", "allow_changes"):
            if not isinstance(value := getattr(self, name), int | None):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        self.callbacks = list(self.callbacks) if isinstance(self.callbacks, Iterable) else self.callbacks
        if self.callbacks is not None and not (isinstance(self.callbacks, list) and all(map(callable, self.callbacks))):
            raise TypeError(f"callbacks takes a list of functions of (study, trial), not {self.callbacks!r}.")
        if self.study is not None and (given := [name for name in _FOR_A_NEW_STUDY if getattr(self, name)]):
            raise ValueError(f"study= is ready made, so {', '.join(given)} cannot apply. Pass them to create_study.")
        if self.study is not None and self.direction and self.wanted_directions != directions_of(self.study):
            raise ValueError(
                f"direction={self.direction!r}, but the study passed as study= has {directions_of(self.study)}. Pass "
                "the direction to create_study."
            )


def _as_python(value: Any) -> Any:
    """Counts and limits often come out of NumPy or pandas."""
    return value.item() if isinstance(value, np.generic) else value


def directions_of(study: optuna.Study) -> list[str]:
    return [each.name.lower() for each in study.directions]
