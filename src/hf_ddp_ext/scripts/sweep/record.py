"""What a sweep records in its study, and the rule that ends a job whose first trials all fail.

Such trials are false starts: the command or the file was wrong, so they do not use up the grid or `run_cap`.
"""

from dataclasses import asdict, dataclass, field

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.records import TrialRecord

MOST_FALSE_STARTS = 3
FORMAT_VERSION = 2
_ATTRIBUTE = "hf_ddp_ext:sweep"


@dataclass
class Record:
    """A system attribute of the study."""

    version: int = FORMAT_VERSION
    false_starts: list[int] = field(default_factory=list)
    setup: dict[str, str] = field(default_factory=dict)
    """Digests of the script's name, the metric and each fixed flag of the latest command."""

    @classmethod
    def of(cls, study: optuna.Study) -> "Record":
        stored = compat.study_attrs(study).get(_ATTRIBUTE, {})
        if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError("It was written by a newer hf_ddp_ext. Upgrade to go on with it.")
        if stored.get("version") == 1:  # its one digest of all flags cannot be compared with these
            return cls(false_starts=stored["false_starts"])
        return cls(**stored)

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
        record = Record.of(study)
        record.false_starts = [*record.false_starts, *(trial.number for trial in self.trials)]
        record.save(study)
