"""This process's part in the job: its group, its position, and what happens when something fails."""

import atexit
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from typing import NoReturn

import torch.distributed as dist

from hf_ddp_ext.distributed import compat, start
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.distributed.store import ForeignValue, MemoryStore, Store
from hf_ddp_ext.errors import DifferentOperations, Preempted, RankFailure
from hf_ddp_ext.monitor import diagnosis, stacks
from hf_ddp_ext.monitor.departure import Departure, uncaught_error
from hf_ddp_ext.monitor.local_peers import StatusFile
from hf_ddp_ext.monitor.patience import Patience
from hf_ddp_ext.monitor.position import Position, Wait
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.monitor.shutdown import exit_process
from hf_ddp_ext.monitor.signals import hide_traceback, on_sigterm
from hf_ddp_ext.monitor.trial_interrupts import TrialInterrupts
from hf_ddp_ext.monitor.watcher import BEAT_S, Watcher

# After an exception that ends a call, how long a rank waits for the others before it raises without them.
_RECOVERY_PATIENCE_S = 3.0
_NCCL_RECOVERY_PATIENCE_S = 20.0  # they must first abort their communicators
_SOCKET_ERROR_PATIENCE_S = 8.0
_REPORT_ATTRIBUTE = "hf_ddp_ext_report"
_EFFECT_ATTRIBUTE = "hf_ddp_ext_is_effect"

_current: "Job | None" = None
_jobs_started = 0


class Agreed(Exception):
    """A base for exceptions that all ranks of a group raise at the same place, so that none needs to be told."""


def current() -> "Job":
    """The job of torch's default process group, or of this process alone if there is none."""
    global _current, _jobs_started
    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    if _current is not None and _current.pid == os.getpid() and _current.group.torch_group is not world:
        _current.close()
        _current = None
    if _current is None or _current.pid != os.getpid():
        if world is not None and world.size() > 1:
            _jobs_started += 1
            prefix = f"hf_ddp_ext/job/{start.attempt()}.{_jobs_started}/"
            _current = Job(Store(compat.default_store(), prefix).reconnect(), world.rank(), world.size())
        else:
            _current = Job(Store(MemoryStore()), 0, 1)
    return _current


class Job:
    """This process's view of the job. It passes failures and SIGTERM between ranks, and knows what each waits for."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        store = replace(store, on_foreign=self._end_for_foreign_value)
        self._watcher: Watcher | None = None
        self._output_dir: str | None = None
        self.store = store
        self.rank = rank
        self.size = size
        self.pid = os.getpid()
        # If this rank serves the store, it must go on doing so when the first group is replaced.
        self._server = compat.default_store() if size > 1 else None
        self.group = Group(store, self, rank, size)
        box = StatusFile() if size > 1 else None
        self.position = Position(rank, self.group, box)
        self._signalled = False
        self._preemptions = 0
        self._recorded: Report | None = None
        self._classify: Callable[[BaseException], str] | None = None
        self.interrupts = TrialInterrupts(self.position, self._free_group)
        self.is_configured = False
        self.is_draining = False
        self._exits_from_call = False
        self._departure: Departure | None = None
        if box:
            self._watcher = Watcher(store, rank, size, self.group, self.position, box, self.interrupts.cancel)
            self._departure = Departure(store, rank, size, self.position, self._watcher, box)
        atexit.register(self._at_exit)

    def configure(self, output_dir: str | None, hang_timeout: float) -> None:
        self._output_dir = output_dir
        self.is_configured = True
        if self._watcher:
            self._watcher.shutdown.output_dir = output_dir
            self._watcher.hang_timeout = hang_timeout

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Surround a call that all ranks must make. If it raises on one rank, it raises on all."""
        position = self.position
        outer = self.position.call
        # Between a trial and the calls that it makes stands the user's code, which may catch what they raise.
        if outer is not None and not self.interrupts.trial_is_innermost:
            self.group.connect(name)
            yield
            return
        position.follow_this_thread()
        position.call = name
        self._recorded = None
        self.interrupts.trial_is_innermost = False
        self._exits_from_call = False
        position.mark(f"the start of {name}")
        try:
            with self._acting_on_sigterm() if outer is None else nullcontext():
                try:
                    if self.group.needs_recovery:
                        self.group.recover()
                    self.group.connect(name)
                    if self._watcher and outer is None:
                        self._watcher.take_stock()
                    yield
                except Preempted:
                    if outer is None:
                        self.preemption_was_handled()
                    raise
                except SystemExit:
                    self._exits_from_call = True
                    raise
                except (Exception, KeyboardInterrupt) as error:
                    if isinstance(error, Agreed) or self._report_of(error):
                        raise
                    raise self._fail_together(error)  # noqa: B904
        finally:
            position.call = outer
            self.interrupts.trial_is_innermost = outer is not None
            position.mark(f"the {'script' if outer is None else 'objective'}, after {name}")

    def _fail_together(self, error: BaseException) -> BaseException:
        report = self.fail(error, self._classify(error) if self._classify else "raise")
        patience = _RECOVERY_PATIENCE_S if self.group.backend == "gloo" else _NCCL_RECOVERY_PATIENCE_S
        if self.in_trial or not isinstance(error, KeyboardInterrupt):
            with suppress(dist.DistError):
                self.group.recover(None if self.in_trial else patience)
        return self.leave_with(report, error)

    def fail(self, error: BaseException, verdict: str = "raise") -> Report:
        """Tell the group that this rank has stopped. Return the first cause, which may be another rank's."""
        report = self._report_of(error) or self.cause_of(error)
        if report is None:
            report = Report.of_exception(self.position.status(with_stack=False), error)
            report.verdict = verdict
            if isinstance(error, DifferentOperations):
                report.kind = "deadlock"
                report.remedy = diagnosis.SAME_OPERATIONS
        if self.group.size > 1:
            with suppress(dist.DistError), self.waiting("the store", [0]):
                report = self._announce(report)
        return report

    def cause_of(self, error: BaseException) -> Report | None:
        """Return the failure of another rank from which this error follows, if there is one."""
        if isinstance(error, RankFailure):
            return error.report
        if (cancelled := self.interrupts.cancellation) and cancelled.verdict == "timeout":
            return cancelled
        # Once we have aborted the group, any error may follow from that: c10d has many, and NCCL leaves rubbish.
        is_effect = self.group.aborted or _is_socket_error(error)
        if self._watcher and is_effect and (cause := self._find_cause(self._watcher, error)):
            vars(error)[_EFFECT_ATTRIBUTE] = True
            return cause
        return None

    def _announce(self, report: Report) -> Report:
        """Make the ranks of this group raise. Return the group's first failure."""
        first = Report(**self.store.claim(f"{self.group.name}/failure", asdict(report), Report))
        self.store.add("alarms")
        return first

    def _find_cause(self, watcher: Watcher, error: BaseException) -> Report | None:
        """A socket error is an effect. If its cause is a death or a hang, the watcher ends the job meanwhile."""
        watcher.socket_error = str(error)
        deadline = self.position.clock + _SOCKET_ERROR_PATIENCE_S
        try:
            while self.position.clock < deadline:
                self.check()
                time.sleep(0.01)
        except RankFailure as failure:
            return failure.report
        finally:
            watcher.socket_error = None
        return None

    def leave_with(self, report: Report, error: BaseException | None) -> BaseException:
        """Record a failure that ends the call, and return what to raise: this rank's own error if it has one."""
        if error is None or (report.rank != self.rank and hasattr(error, _EFFECT_ATTRIBUTE)):
            error = report.as_exception()
            error.__suppress_context__ = True
        self._recorded = report
        vars(error)[_REPORT_ATTRIBUTE] = report
        # The error may yet be caught, so the files that launchers read are written only at exit.
        if report.reporter == self.rank and not self.in_trial and not report.is_pruning:
            report.save(self._output_dir)
        if report.is_interrupt:
            hide_traceback(error)
        return error

    def _report_of(self, error: BaseException | None) -> Report | None:
        return self._recorded if getattr(error, _REPORT_ATTRIBUTE, None) is self._recorded else None

    @property
    def in_trial(self) -> bool:
        return self.position.trial is not None

    @property
    def preempted(self) -> bool:
        """Some rank has had a SIGTERM that has not yet been acted on. Ranks learn of it at different moments."""
        return self._signalled or bool(self._watcher and self._watcher.preemptions > self._preemptions)

    def preemption_was_handled(self) -> None:
        """Note, on all ranks at the same step, that the checkpoint for the last SIGTERM is saved."""
        self._signalled = False
        self._preemptions += 1

    def _preempt(self) -> None:
        if self._watcher and not self._signalled:
            self._watcher.announce_preemption(self._preemptions + 1)
        self._signalled = True

    def _acting_on_sigterm(self) -> AbstractContextManager[None]:
        """Note SIGTERM for the end of the step, and act without that where no step will end."""
        patience = Patience(self.position)

        def tick() -> None:
            is_preempted = self.preempted and not (self._watcher and self._watcher.shutdown.has_begun)
            patience.tick(is_preempted, in_trainer=not self.interrupts.in_objective)
            self.interrupts.tick(is_preempted)
            if self._watcher:
                self._watcher.asks_for_time = is_preempted and not patience.has_run_out
            if patience.has_run_out:
                self._end_if_all_are_stuck(patience.stalled)

        return on_sigterm(self._preempt, tick)

    def _end_if_all_are_stuck(self, seconds: float) -> None:
        """End the job, unless another rank may yet come to a checkpoint."""
        me = self.position.status()
        me.stack = stacks.describe(self.position.frames())
        report = diagnosis.stuck(me)
        if watcher := self._watcher:
            # The rank that knows most reports first: one that has read all statuses, then one that waits for nobody.
            turn = 0 if watcher.stall_report else 2 if me.op or me.foreign else 1
            if watcher.seconds_since_time_was_asked < diagnosis.SILENT_AFTER_S + turn * BEAT_S:
                return
            report = watcher.stall_report or report
        cause = f"SIGTERM: the job is stuck, and has come to no checkpoint in {seconds:.0f} s. {report.cause}"
        remedy = "Look at the stacks above for what holds the job up. Then resume from its last checkpoint."
        self.end(replace(report, cause=cause, remedy=remedy, verdict="preempted"))

    # Trials.

    @contextmanager
    def trial(self, number: int, key: str, classify: Callable[[BaseException], str]) -> Iterator[None]:
        """Surround a trial's objective. `key` names it for `cancel_trial`, and `classify` judges this rank's errors."""
        self.position.trial = number
        self._classify = classify
        try:
            with self.interrupts.trial(key):
                yield
        finally:
            self._classify = None

    def cancel_trial(self, family: str, key: str, report: Report) -> None:
        """From any thread: make the ranks that run this trial raise."""
        if self._watcher:
            self.store.set(f"{family}/cancel", [key, asdict(report)])
            self.store.add("alarms")
        else:
            self.interrupts.cancel(key, report)

    def _free_group(self, report: Report) -> None:
        if self.group.size > 1:
            self._announce(report)

    def end(self, report: Report) -> NoReturn:
        """From any thread: end the whole job with this report."""
        if self._watcher:
            self._watcher.shutdown.end(report, self._watcher.working_store)
        report.write(self._output_dir, first=True)
        report.show()
        exit_process(report)

    def _end_for_foreign_value(self, error: ForeignValue) -> None:
        """An exception would end only the thread that read the value, or be caught as a trial's failure."""
        if not (self._watcher and self._watcher.shutdown.has_begun):
            self.end(Report("network", str(error), error.remedy, reporter=self.rank))

    @contextmanager
    def draining_on_deaths(self, spare: Callable[[int], None]) -> Iterator[None]:
        """If a rank of another group ends the job meanwhile, call `spare` with it, and save this group's trial."""
        assert self._watcher is not None
        self._watcher.shutdown.before_exit = functools.partial(self._drain, spare)
        try:
            yield
        finally:
            self._watcher.shutdown.before_exit = None

    def _drain(self, spare: Callable[[int], None], culprit: int) -> None:
        assert self._departure is not None
        self.is_draining = culprit not in self.group.members
        self._signalled = self.is_draining
        self._departure.drain(lambda: spare(culprit), self.is_draining, self.size - self.group.size)

    def wait_if_draining(self) -> None:
        while self.is_draining:
            time.sleep(1)  # the watcher will end the process

    # What the group calls while it waits.

    @contextmanager
    def waiting(
        self, op: str, ranks: Sequence[int], patient: bool = False, collective: str | None = None
    ) -> Iterator[None]:
        position = self.position
        group = self.group
        outer = position.wait
        position.wait = Wait(op, ranks, patient, group.name, group.ops, group.collectives_since_op(), collective)
        position.mark(position.phase)
        try:
            yield
        finally:
            position.wait = outer
            self.progress()

    def check(self) -> None:
        if watcher := self._watcher:
            while watcher.shutdown.has_begun and not self.is_draining:
                time.sleep(0.05)  # the watcher is printing the report, and will end the process
            if (failure := watcher.failure) and failure[0] == self.group.name:
                raise failure[1].as_exception()
        if report := self.interrupts.cancellation:
            raise report.as_exception()

    def progress(self) -> None:
        self.position.progress()

    # The end of the process.

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        if self._departure:
            self._departure.close()

    def _at_exit(self) -> None:
        if os.getpid() != self.pid:
            return
        error = uncaught_error()
        report = None
        if error is not None:
            report = self._report_of(error)
            if report is None and self._watcher and _is_socket_error(error):
                report = self._find_cause(self._watcher, error)
            report = report or Report.of_exception(self.position.status(with_stack=False), error)
        if self._departure is None:
            if report and self._output_dir:
                report.write(self._output_dir, first=True)
            if report and report.is_interrupt and self._report_of(error):
                report.show()
            return
        with suppress(RankFailure):
            self.check()
        self._departure.leave(report)
        # NCCL's orderly shutdown is a collective, and peers that are still in the call would match it with another.
        self.group.close(failed=report is not None or (self._exits_from_call and self.group.backend != "gloo"))


def _is_socket_error(error: BaseException) -> bool:
    if isinstance(error, RankFailure) or not isinstance(error, RuntimeError):
        return False
    text = str(error)
    return isinstance(error, dist.DistError) or any(
        mark in text for mark in ("gloo/", "gloo\\", "NCCL communicator", "NCCL error")
    )
