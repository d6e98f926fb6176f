"""What a sweep records in its study, and the rule that ends a job whose first trials all fail.

Such trials are false starts: the command or the file was wrong, so they do not use up the grid or `run_cap`.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.records import TrialRecord

MOST_FALSE_STARTS = 3
FORMAT_VERSION = 3
_ATTRIBUTE = "hf_ddp_ext:sweep"


@dataclass
class SweepRecord:
    """A system attribute of the study."""

    version: int = FORMAT_VERSION
    false_starts: list[int] = field(default_factory=list)
    setup: dict[str, str] = field(default_factory=dict)
    """Digests of the script's name, the metric and each fixed flag of the latest command."""
    files: dict[str, str] = field(default_factory=dict)
    """A digest of each of the project's files that a score depends on. Paths start from the current folder."""
    outputs: list[str] = field(default_factory=list)
    """The files outside the trials' folders that the script writes once its training has begun."""
    caches: list[str] = field(default_factory=list)
    """Those that it writes before."""
    writes_in_training: bool = False
    """Some outputs are written during the training, so only training again makes them the winner's."""
    root: str | None = None
    """Where the trials' folders are, for a script that has no flag for its output."""
    held_out: int = 0
    drew_unseeded: bool = False
    checks: dict[str, list[float | None]] = field(default_factory=dict)
    """The scores from fresh seeds, by "baseline" or a trial's number. None stands for a run that diverged."""
    final_run: list[int] | None = None
    """The trial whose files the script has written last, and how many trials and checks there were then."""

    @classmethod
    def of(cls, study: optuna.Study) -> "SweepRecord":
        stored = compat.study_attrs(study).get(_ATTRIBUTE, {})
        if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError("It was written by a newer hf_ddp_ext. Upgrade to go on with it.")
        if stored.get("version") == 1:  # its one digest of all flags cannot be compared with these
            return cls(false_starts=stored["false_starts"])
        return cls(**stored | {"version": FORMAT_VERSION})

    @classmethod
    def update(cls, study: optuna.Study, **changes: Any) -> None:
        record = cls.of(study)
        if (changed := replace(record, **changes)) != record:
            changed.save(study)

    def save(self, study: optuna.Study) -> None:
        compat.set_study_attr(study, _ATTRIBUTE, asdict(self))


class FirstFailures:
    """An Optuna callback that stops a job whose first trials all fail."""

    def __init__(self) -> None:
        self.trials: list[FrozenTrial] = []
        self._has_worked = False

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        # A trial that the scheduler has paused has worked, although it has not ended.
        running = study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        is_paused = any(TrialRecord.of(each).paused for each in running)
        if (trial.state != TrialState.FAIL or is_paused) and not self.has_stopped:
            self._has_worked = True
            self.trials = []
        elif trial.state == TrialState.FAIL and not (self._has_worked or TrialRecord.of(trial).replaced):
            self.trials.append(trial)
            if self.has_stopped:
                study.stop()

    @property
    def has_stopped(self) -> bool:
        return len(self.trials) >= MOST_FALSE_STARTS

    def forgive(self, study: optuna.Study) -> None:
        record = SweepRecord.of(study)
        record.false_starts = [*record.false_starts, *(trial.number for trial in self.trials)]
        record.save(study)
