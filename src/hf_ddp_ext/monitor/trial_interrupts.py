"""Making a trial's objective raise, when the trial is cancelled or the objective holds a SIGTERM back."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.monitor.position import Position
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.monitor.signals import interrupt, interruptible

_CANCEL_GRACE_S = 2.0
_OBJECTIVE_GRACE_S = 2.0  # after SIGTERM, for an objective to return or to reach a Trainer


class TrialInterrupts:
    """Follows the trials of this rank. `free_group` aborts the collectives of its group, with a failure."""

    def __init__(self, position: Position, free_group: Callable[[Report], None]) -> None:
        self._position = position
        self._free_group = free_group
        self.trial_is_innermost = False
        """A trial is running, and has made no call of ours that has yet to return."""
        self._key: str | None = None
        self._cancelled: tuple[str, Report] | None = None
        self._objective_is_running = False
        self._objective_was_interrupted = False
        self._interrupt_at: float | None = None

    @contextmanager
    def trial(self, key: str) -> Iterator[None]:
        """Surround a trial, which `cancel` names by this key."""
        self._key = key
        self.trial_is_innermost = True
        try:
            with interruptible(self._on_interrupt):
                yield
        finally:
            self._key = None
            self.trial_is_innermost = False

    @contextmanager
    def objective(self) -> Iterator[None]:
        """Surround the user's code in a trial. Outside a Trainer it has nothing to save, so SIGTERM interrupts it.

        Ranks are then in different places. So this raises a failure with the verdict "preempted", whatever the
        objective made of the interruption, and the group recovers as from any other.
        """
        self._objective_was_interrupted = False
        self._objective_is_running = True
        try:
            yield
        finally:
            self._objective_is_running = False
            if self._objective_was_interrupted:
                me = self._position.status(with_stack=False)
                report = Report.about(me, "exception", f"SIGTERM has interrupted {me.who} in {me.where}.", "Resume.")
                raise replace(report, verdict="preempted").as_exception()

    @property
    def in_objective(self) -> bool:
        """The user's objective is running, outside any Trainer."""
        return self._objective_is_running and self.trial_is_innermost

    def tick(self, is_preempted: bool) -> None:
        """From another thread, now and then: interrupt an objective that has held a SIGTERM back for too long."""
        if not (is_preempted and self.in_objective):
            self._interrupt_at = None
        elif self._interrupt_at is None:
            self._interrupt_at = time.monotonic() + _OBJECTIVE_GRACE_S
        elif time.monotonic() >= self._interrupt_at:
            interrupt(self._position.thread, Preempted)

    @property
    def cancellation(self) -> Report | None:
        """The failure that the running trial must raise, if it has been cancelled."""
        cancelled = self._cancelled
        return cancelled[1] if cancelled and cancelled[0] == self._key else None

    def cancel(self, key: str, report: Report) -> None:
        """From any thread: note that a trial is cancelled. If it has not noticed that soon, it is freed by force."""
        if self._cancelled and self._cancelled[0] == key:
            return
        self._cancelled = (key, report)
        timer = threading.Timer(_CANCEL_GRACE_S, self._free_cancelled_trial)
        timer.name = "hf_ddp_ext-cancel"
        timer.daemon = True
        timer.start()

    def _free_cancelled_trial(self) -> None:
        """Abort the trial's collectives, and after a timeout interrupt it, since it has reached none of our code."""
        if report := self.cancellation:
            self._free_group(report)
            if report.verdict == "timeout":
                interrupt(self._position.thread, TimeoutError)

    def _on_interrupt(self) -> None:
        if self._position.wait is not None:
            return
        if report := self.cancellation:
            raise report.as_exception()
        if self._interrupt_at is not None and self.in_objective:
            self._interrupt_at = None
            self._objective_was_interrupted = True
            raise Preempted
