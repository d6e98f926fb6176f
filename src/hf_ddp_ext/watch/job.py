"""This process's part in the job: its group, its position, and what happens when something fails."""

import atexit
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

import torch.distributed as dist

from hf_ddp_ext.cluster import torchrun
from hf_ddp_ext.sync import c10d, start
from hf_ddp_ext.sync.group import Group
from hf_ddp_ext.sync.store import MemoryStore, Store
from hf_ddp_ext.watch.neighbours import Blackbox
from hf_ddp_ext.watch.position import Position, Wait
from hf_ddp_ext.watch.report import RankFailure, Report
from hf_ddp_ext.watch.signals import Preempted, on_sigterm
from hf_ddp_ext.watch.watcher import TICK_S, Watcher

# After an exception that ends a call, how long a rank waits for the others before it raises without them.
_RECOVERY_PATIENCE_S = 3.0
_SOCKET_ERROR_PATIENCE_S = 8.0
_REPORT_ATTRIBUTE = "hf_ddp_ext_report"

_current: "Job | None" = None
_jobs_started = 0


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
            _current = Job(Store(c10d.default_store(), prefix).reconnect(), world.rank(), world.size())
        else:
            _current = Job(Store(MemoryStore()), 0, 1)
    return _current


class Job:
    def __init__(self, store: Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size, self.pid = store, rank, size, os.getpid()
        # If this rank serves the store, it must go on doing so when the first group is replaced.
        self._server = c10d.default_store() if size > 1 else None
        self.group = Group(store, self, rank, size)
        self._box = Blackbox() if size > 1 else None
        self.position = Position(rank, self.group, self._box)
        self._watcher = Watcher(store, rank, size, self.group, self.position, self._box) if self._box else None
        self._output_dir: str | None = None
        self._signalled = False
        self._preemptions = 0
        self._recorded: Report | None = None
        atexit.register(self._at_exit)

    def configure(self, output_dir: str | None, hang_timeout: float) -> None:
        self._output_dir = output_dir
        if self._watcher:
            self._watcher.ending.output_dir, self._watcher.hang_timeout = output_dir, hang_timeout

    @contextmanager
    def call(self, name: str) -> Iterator[None]:
        """Surround a call that all ranks must make. If it raises on one rank, it raises on all."""
        position = self.position
        if position.call is not None:
            self.group.meet(name)
            yield
            return
        position.follow_this_thread()
        position.call, position.trial = name, None
        self._recorded = None
        position.mark(f"the start of {name}")
        try:
            with on_sigterm(self._preempt):
                try:
                    if self.group.needs_recovery:
                        self.group.recover()
                    self.group.meet(name)
                    if self._watcher:
                        self._watcher.take_stock()
                        self.group.connect()
                    yield
                except Preempted:
                    self._signalled = False
                    self._preemptions += 1
                    raise
                except (Exception, KeyboardInterrupt) as error:
                    if self._report_of(error):
                        raise  # a search has already settled it
                    report = self.fail(error)
                    if not isinstance(error, KeyboardInterrupt):
                        with suppress(dist.DistError):
                            self.group.recover(_RECOVERY_PATIENCE_S)
                    raise self.leave_with(report, error)  # noqa: B904
        finally:
            position.call = None
            position.mark(f"the script, after {name}")

    def fail(self, error: BaseException, verdict: str = "raise") -> Report:
        """Tell the group that this rank has stopped. Returns the first cause, which may be another rank's."""
        if isinstance(error, RankFailure):
            return error.report
        if self._watcher and _is_socket_error(error) and (cause := self._find_cause(self._watcher, error)):
            return cause
        report = Report.of_exception(self.position.status(with_stack=False), error)
        report.verdict = verdict
        if self.group.size > 1:
            with suppress(dist.DistError), self.waiting("the store", [0]):
                report = self.announce(report, self.group.name)
        return report

    def announce(self, report: Report, group_name: str) -> Report:
        """Make the ranks of a group raise. Returns its first failure."""
        first = Report(**self.store.claim(f"{group_name}/failure", asdict(report)))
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
        if error is None or (report.rank != self.rank and _is_socket_error(error)):
            error = RankFailure.of(report)
            error.__suppress_context__ = True
        self._recorded = vars(error)[_REPORT_ATTRIBUTE] = report
        report.write(self._output_dir, first=report.reporter == self.rank)
        return error

    def _report_of(self, error: BaseException) -> Report | None:
        return self._recorded if getattr(error, _REPORT_ATTRIBUTE, None) is self._recorded else None

    @property
    def preempted(self) -> bool:
        """Some rank has had a SIGTERM that has not yet been acted on. Ranks learn of it at different moments."""
        return self._signalled or bool(self._watcher and self._watcher.preemptions > self._preemptions)

    def _preempt(self) -> None:
        if self._watcher and not self._signalled:
            self._watcher.announce_preemption(self._preemptions + 1)
        self._signalled = True

    # What the group calls while it waits.

    @contextmanager
    def waiting(self, op: str, ranks: Sequence[int], patient: bool = False) -> Iterator[None]:
        position, group = self.position, self.group
        outer, position.wait = (
            position.wait,
            Wait(op, ranks, patient, group.name, group.ops, group.collectives_started()),
        )
        position.mark(position.phase)
        try:
            yield
        finally:
            position.wait = outer
            self.progress()

    def check(self) -> None:
        if watcher := self._watcher:
            while watcher.ending.has_begun:
                time.sleep(1)  # the watcher is printing the report, and will end the process
            if (failure := watcher.failure) and failure[0] == self.group.name:
                raise RankFailure.of(failure[1])

    def progress(self) -> None:
        self.position.progressed = self.position.clock

    # The end of the process.

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        if self._watcher and self._box:
            self._watcher.stop()
            self._box.close()

    def _at_exit(self) -> None:
        if os.getpid() != self.pid:
            return
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        report = None
        if error is not None:
            report = self._report_of(error)
            if report is None and self._watcher and _is_socket_error(error):
                report = self._find_cause(self._watcher, error)
            report = report or Report.of_exception(self.position.status(with_stack=False), error)
        if not (self._watcher and self._box):
            if report and self._output_dir:
                report.write(self._output_dir, first=True)
            return
        with suppress(RankFailure):
            self.check()
        self.position.left = report is None
        self.position.mark(self.position.phase)
        if report is not None:
            self._watcher.ending.at_exit(report, self._watcher.working_store)
        self._watcher.stop(self._last_words)
        self._box.close()
        self.group.close()

    def _last_words(self, store: Store) -> None:
        if self.rank:
            store.add("closed")
        elif not torchrun.agent_hosts_store(os.environ):
            # The store ends with this process. Warned, the others stop using it without a screen of socket errors.
            store.set("closing", True)
            store.add("alarms")
            self._wait_for_count(store, "closed", 5 * TICK_S)

    def _wait_for_count(self, store: Store, key: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while store.add(key, 0) < self.size - 1 and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_socket_error(error: BaseException) -> bool:
    if isinstance(error, RankFailure) or not isinstance(error, RuntimeError):
        return False
    text = str(error)
    return isinstance(error, dist.DistError) or any(mark in text for mark in ("gloo/", "gloo\\", "NCCL communicator"))
