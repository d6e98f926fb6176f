"""The arguments of a search, checked before any rank waits for another."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.lockstep import sources
from hf_ddp_ext.search.values import nearest

_STUDY_OPTIONS = ("storage", "sampler", "pruner", "study_name", "load_if_exists", "directions")


@dataclass
class Options:
    hp_space: Callable[[Any], dict[str, Any]] | None = None
    compute_objective: Callable[[dict[str, float]], Any] | None = None
    n_trials: int | None = 20
    direction: Any = "minimize"
    backend: Any = None
    hp_name: Callable[[Any], str] | None = None

    timeout: float | None = None
    n_jobs: int = 1
    catch: Any = ()
    callbacks: Any = None
    gc_after_trial: bool = False
    show_progress_bar: bool = False
    study: Any = None
    ranks_per_trial: int | None = None
    max_trials: int | None = None
    keep_checkpoints: str = "all"
    for_study: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def parse(cls, *args: Any, **kwargs: Any) -> "Options":
        known = [each.name for each in fields(cls) if each.init] + list(_STUDY_OPTIONS)
        for name in kwargs:
            if name not in known:
                raise TypeError(f"hyperparameter_search() has no option {name!r}.{nearest(name, known)}")
        options = cls(*args, **{name: value for name, value in kwargs.items() if name not in _STUDY_OPTIONS})
        options.for_study = {name: value for name, value in kwargs.items() if name in _STUDY_OPTIONS}
        options.catch = (options.catch,) if isinstance(options.catch, type) else tuple(options.catch or ())
        return options

    def check(self, trainer: Any, ranks: int) -> None:
        if trainer.model_init is None:
            raise RuntimeError("A search builds a model for each trial: give Trainer model_init= in place of model=.")
        if self.n_jobs != 1:
            raise ValueError(
                f"n_jobs={self.n_jobs} would run trials in threads that share one Trainer and one process group. Use "
                "ranks_per_trial to run several trials at a time."
            )
        for name in ("n_trials", "max_trials"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= 0):
                raise ValueError(f"{name} must be a whole number, 0 or more, or None; not {value!r}.")
        if self.keep_checkpoints not in ("all", "best"):
            raise ValueError(f"keep_checkpoints must be 'all' or 'best', not {self.keep_checkpoints!r}.")
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in self.catch):
            raise TypeError(f"catch takes exception classes, not {self.catch!r}.")
        if self.study is not None and (given := [name for name, value in self.for_study.items() if value]):
            raise ValueError(f"study= is ready made, so {', '.join(given)} cannot apply. Pass them to create_study.")
        self._check_groups(trainer, ranks)

    def _check_groups(self, trainer: Any, ranks: int) -> None:
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        size = ranks if self.ranks_per_trial is None else self.ranks_per_trial
        if type(size) is not int or size not in divisors:
            listed = ", ".join(map(str, divisors))
            raise ValueError(f"ranks_per_trial={size!r} does not divide the job's {ranks} ranks. Use one of: {listed}.")
        sharded = inside.why_not_plain(trainer) if ranks > 1 else None
        if sharded and (size < ranks or self.catch):
            raise ValueError(
                f"{'ranks_per_trial' if size < ranks else 'catch'} needs plain DDP, because it replaces the process "
                f"group, and {sharded} keeps groups of its own. Leave it out."
            )
        if size < ranks and sources.is_presharded(trainer):
            raise ValueError(
                "ranks_per_trial needs the whole training data on every rank: with presharded data each trial would "
                "see only its own ranks' shards. Give all ranks the same data set, or leave ranks_per_trial out."
            )
