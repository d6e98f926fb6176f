"""Ending a job: one rank's report is chosen, printed once and last, and no process is left."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn, TypeVar

import psutil

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed.store import Store, pauses, within
from hf_ddp_ext.errors import PREEMPTED_EXIT_CODE
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.local_peers import LocalPeers
from hf_ddp_ext.monitor.report import Report, without_blocking

T = TypeVar("T")

_STORE_LIMIT_S = 3.0
_POINTERS_LIMIT_S = 1.5
_LAST_LOOK_S = 0.4


def exit_process(report: Report) -> NoReturn:
    """From any thread: end this process and its workers. After SIGTERM, the code tells a scheduler to requeue."""
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
        child.kill()
    compat.exit_now(PREEMPTED_EXIT_CODE if report.verdict == "preempted" else 1)


class Shutdown:
    """Ends this process, and through the store all the others, with one report."""

    def __init__(self, rank: int, size: int, peers: LocalPeers) -> None:
        self._rank = rank
        self._size = size
        self._peers = peers
        self.output_dir: str | None = None
        self.has_begun = False
        self.before_exit: Callable[[int], None] | None = None
        """It is called with the rank to blame, once the report is out."""
        self._once = threading.Lock()
        self._store: Store | None = None

    def end(self, report: Report, store: Store | None) -> NoReturn:
        """End the whole job with this report, unless another rank's came first. Does not return.

        Without a store, one rank speaks for each machine.
        """
        self._begin(store)
        report.reporter = self._rank
        report = Report(**self._peers.claim(asdict(report)))
        if report.reporter == self._rank:
            self.add_frozen_stacks(report, wake=True)
            report = self._publish(report)
        self._exit(report)

    def follow(self, report: Report, store: Store | None) -> NoReturn:
        """End this rank as another has decided. Does not return."""
        self._begin(store)
        self._peers.claim(asdict(report))  # for peers that lose the store before they read it
        self._exit(report)

    def at_exit(self, report: Report, store: Store | None) -> None:
        """For a process that is already ending on an uncaught exception."""
        self._begin(store)
        self._tell(self._publish(Report(**self._peers.claim(asdict(report)))))
        self._once.release()

    def add_frozen_stacks(self, report: Report, wake: bool) -> None:
        for rank in report.frozen[:4]:
            if rank in self._peers.by_rank and (stack := self._peers.by_rank[rank].stack(wake)):
                if report.frozen == [report.rank]:
                    report.details = [line for line in report.details if line.startswith("First cause")]
                report.details += [f"Rank {rank} is frozen at:", *(f"  {line}" for line in stack)]

    def _begin(self, store: Store | None) -> None:
        self.has_begun = True
        self._once.acquire()  # a second thread stays here until the process ends
        self._store = store

    def _ask(self, question: Callable[[Store], T]) -> T | None:
        """The store may have gone, or its host may be frozen. It is then not asked again."""
        if store := self._store:
            with suppress(RuntimeError, TimeoutError):
                return within(_STORE_LIMIT_S, lambda: question(store))
            self._store = None
        return None

    def _publish(self, report: Report) -> Report:
        first = self._ask(lambda store: store.claim("fatal", asdict(report), Report))
        self._ask(lambda store: store.add("alarms"))
        return Report(**first) if first else report

    def _exit(self, report: Report) -> NoReturn:
        if report.reporter != self._rank:
            without_blocking(lambda: logger.error(f"Rank {self._rank}: {report.pointer()}"))
        self._tell(report)
        for rank, peer in self._peers.by_rank.items():
            if rank != self._rank and (rank in report.frozen or peer.state() == "gone"):
                peer.end()
            elif rank == self._rank:
                with suppress(OSError):
                    peer.path.unlink()
        if self.before_exit and report.rank is not None:
            self.before_exit(report.rank)
        exit_process(report)

    def _tell(self, report: Report) -> None:
        """Print the report on one rank. The others wait for that, since a launcher ends all ranks when one exits."""
        first = report.reporter == self._rank
        report.write(self.output_dir, first)
        if not first:
            self._ask(lambda store: store.add("pointed"))
            if not self._wait(lambda store: store.peek("shown"), 2 * _POINTERS_LIMIT_S):
                self._show_once(report)  # the reporter is still busy, and may be ended before it can speak
            return
        absent = max(len(report.frozen), report.kind in ("exit", "vanished", "mismatch"))
        self._wait(lambda store: store.add("pointed", 0) >= self._size - 1 - absent, _POINTERS_LIMIT_S)
        if self._store is None:
            for rank in report.frozen:  # if it has the store, torch complains when it goes: let that come first
                if rank in self._peers.by_rank:
                    self._peers.by_rank[rank].end()
                    time.sleep(_LAST_LOOK_S)
        self._show_once(report)

    def _show_once(self, report: Report) -> None:
        turn = self._ask(lambda store: store.add("speakers"))
        if turn == 1 or (turn is None and report.reporter == self._rank):
            report.show()
            self._ask(lambda store: store.set("shown", True))
        elif turn:
            self._wait(lambda store: store.peek("shown"), _POINTERS_LIMIT_S)
        if self._rank == 0 and self._store:
            time.sleep(_LAST_LOOK_S)  # the store may end with this process

    def _wait(self, done: Callable[[Store], object], seconds: float) -> bool:
        return any(self._ask(done) for _ in pauses(0.02, seconds))
