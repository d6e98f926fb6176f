"""Trials that failed because the command or the file was wrong. They do not use up the grid or `run_cap`."""

from collections.abc import Iterable

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search import compat, recovery

MOST = 3
"""A job whose first trials all fail ends after this many."""
FORMAT_VERSION = 1
_RECORD = "hf_ddp_ext:sweep"


def numbers(study: optuna.Study) -> set[int]:
    record = compat.study_attrs(study).get(_RECORD, {})
    if record.get("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError("This sweep was written by a newer hf_ddp_ext. Upgrade to go on with it.")
    return set(record.get("false_starts", ()))


def record(study: optuna.Study, trials: Iterable[FrozenTrial]) -> None:
    all_so_far = sorted(numbers(study) | {trial.number for trial in trials})
    compat.set_study_attr(study, _RECORD, {"version": FORMAT_VERSION, "false_starts": all_so_far})


class Watch:
    """An Optuna callback that stops a job whose first trials all fail."""

    def __init__(self) -> None:
        self.failed: list[FrozenTrial] = []
        self.has_succeeded = False

    def __call__(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if trial.state != TrialState.FAIL:
            self.has_succeeded = True
        elif not self.has_succeeded and not recovery.record_of(trial).get("replaced"):
            self.failed.append(trial)
            if len(self.failed) == MOST:
                study.stop()

    @property
    def has_stopped(self) -> bool:
        return len(self.failed) >= MOST
