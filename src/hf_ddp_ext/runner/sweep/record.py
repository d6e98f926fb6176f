"""What a sweep records in its study, and the rule that ends a job whose first trials all fail.

Such trials are false starts: the command or the file was wrong, so they do not use up the grid or `run_cap`.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.records import TrialRecord

MOST_FALSE_STARTS = 3
FORMAT_VERSION = 4
_ATTRIBUTE = "hf_ddp_ext:sweep"


@dataclass
class SweepRecord:
    """A system attribute of the study."""

    false_starts: list[int] = field(default_factory=list)
    rewritten: list[str] = field(default_factory=list)
    """The files that the script both reads and writes. Paths start from the current folder."""

    @classmethod
    def of(cls, study: optuna.Study) -> "SweepRecord":
        stored = as_stored(study)
        return cls(stored.get("false_starts", []), stored.get("rewritten", []))

    def save(self, study: optuna.Study) -> None:
        compat.set_study_attr(study, _ATTRIBUTE, {"version": FORMAT_VERSION, **asdict(self)})


def as_stored(study: optuna.Study) -> dict[str, Any]:
    stored: dict[str, Any] = compat.study_attrs(study).get(_ATTRIBUTE, {})
    if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError("It was written by a newer hf_ddp_ext. Upgrade to go on with it.")
    return stored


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
