"""A rank's way out of its job when the process ends, in an order that leaves the others a working store."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from hf_ddp_ext.distributed.store import Store, pauses, within
from hf_ddp_ext.environments import torchrun
from hf_ddp_ext.monitor.local_peers import StatusFile
from hf_ddp_ext.monitor.position import Position
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.monitor.watcher import TICK_S, Watcher

_DRAIN_LIMIT_S = 25.0  # torchrun sends SIGKILL 30 s after a rank has died


def uncaught_error() -> BaseException | None:
    """Return the exception on which the script is ending, if any. In a console, that is just the last one."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


class Departure:
    """Takes one of several ranks out of the job."""

    def __init__(
        self, store: Store, rank: int, size: int, position: Position, watcher: Watcher, box: StatusFile
    ) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._position = position
        self._watcher = watcher
        self._box = box

    def close(self) -> None:
        """Stop watching, for a process that goes on with another group."""
        self._watcher.stop()
        self._box.close()

    def leave(self, report: Report | None) -> None:
        """Tell the others that this process is ending: as planned, or else with this report."""
        self._position.left = report is None
        self._position.mark(self._position.phase)
        if report is not None:
            self._watcher.shutdown.at_exit(report, self._watcher.working_store)
        self._watcher.stop(self._last_words)
        self._box.close()

    def drain(self, spare: Callable[[], None], is_draining: bool, draining_ranks: int) -> None:
        """When a death ends the job: call `spare`, and hold the exit back until the other groups' trials are saved."""
        deadline = time.monotonic() + _DRAIN_LIMIT_S
        with suppress(Exception):  # the storage and the store may both have gone with the culprit
            within(_DRAIN_LIMIT_S / 2, spare)
        for _ in pauses(limit=deadline - time.monotonic()):
            if not is_draining or self._position.trial is None:
                break
        if torchrun.agent_hosts_store(os.environ):
            return

        def leave_last() -> None:
            """The store ends with rank 0, and checkpoints need it."""
            self._store.add("drained", is_draining)
            if self._rank == 0:
                _wait_for_count(self._store, "drained", draining_ranks, deadline - time.monotonic())

        with suppress(RuntimeError, TimeoutError):
            within(max(1, deadline - time.monotonic()), leave_last)

    def _last_words(self, store: Store) -> None:
        if self._rank:
            store.add("closed")
        elif not torchrun.agent_hosts_store(os.environ):
            # The store ends with this process. Warned, the others stop using it without a screen of socket errors.
            store.set("closing", True)
            store.add("alarms")
            _wait_for_count(store, "closed", self._size - 1, 5 * TICK_S)


def _wait_for_count(store: Store, key: str, count: int, seconds: float) -> None:
    for _ in pauses(limit=seconds):
        if store.add(key, 0) >= count:
            break
