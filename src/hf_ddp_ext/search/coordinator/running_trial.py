"""A trial that groups are working on, and how the coordinator ends it early."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.search.coordinator.served_trial import ServedTrial

FREEING_LIMIT_S = 30.0
"""How long a trial that has timed out gets to stop, before the job ends so that its launcher can restart it."""


@dataclass
class RunningTrial:
    """One try or segment of a trial. Its ranks hear of a cancellation under `family`, and know it by `key`."""

    served: ServedTrial
    members: list[int]
    family: str
    key: str
    job: Job
    lock: AbstractContextManager[object]
    """The coordinator's."""
    _timer: threading.Timer | None = None
    _is_ending: bool = False
    _has_returned: bool = False

    @property
    def number(self) -> int:
        return self.served.trial.number

    def cancel(self, report: Report) -> None:
        """Make its ranks raise this failure."""
        self.job.cancel_trial(self.family, self.key, report)

    def limit(self, trial_timeout: float, spent: float) -> None:
        """End it when its time is up, of which earlier segments have `spent` some."""
        cause = f"Trial {self.number} was still running after trial_timeout={trial_timeout:g} s."
        self._after(trial_timeout - spent, partial(self.end_early, cause))

    def end_early(self, cause: str) -> None:
        """From another thread: fail it for good, and end the job if its ranks do not come back."""
        with self.lock:
            if self._has_returned or self._is_ending:
                return
            self._is_ending = True
            report = Report.of_exception(Status(self.members[0], trial=self.number), TimeoutError(cause))
            report = replace(report, cause=cause, remedy="Raise trial_timeout if it is only slow.", verdict="timeout")
            self.served.note(given_up=cause)
            self.cancel(report)
            self._after(FREEING_LIMIT_S, partial(self._give_up_on_ranks, report))

    def close(self) -> None:
        """Note that its ranks have come back."""
        self._has_returned = True
        if self._timer:
            self._timer.cancel()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, action)
        self._timer.name = "hf_ddp_ext-trial-timeout"
        self._timer.daemon = True
        self._timer.start()

    def _give_up_on_ranks(self, report: Report) -> None:
        if not self._has_returned:
            cause = f"{report.cause} Its ranks could not be freed within {FREEING_LIMIT_S:g} s."
            remedy = "Start the job again, or use --max-restarts: the search goes on without that trial."
            frozen = [rank for rank in self.members if rank != self.job.rank]
            self.job.end(replace(report, kind="hang", cause=cause, remedy=remedy, frozen=frozen))
