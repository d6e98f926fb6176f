"""Ranks on the same machine, which can be read even when they are frozen or dead."""

import faulthandler
import json
import mmap
import os
import re
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hf_ddp_ext.distributed.store import Store
from hf_ddp_ext.environments import network
from hf_ddp_ext.monitor import stacks
from hf_ddp_ext.monitor.rank_status import Status

# faulthandler answers this in C, so it works while the GIL is held. Only Linux has signals that nobody else uses.
_DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) and getattr(signal, "SIGRTMIN", 0) + 7
_SLOT = 512
POSITION = 0
MEMORY = 1


class StatusFile:
    """A small file with this rank's latest position. Writing it is a copy in memory."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="hf_ddp_ext-")
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._file.write(b" " * 2 * _SLOT)
        self._map = mmap.mmap(descriptor, 2 * _SLOT)
        self._catches_crashes = not faulthandler.is_enabled()  # if it is, the user wants the stack elsewhere
        if self._catches_crashes:
            faulthandler.enable(self._file)
        if _DUMP_SIGNAL:
            faulthandler.register(_DUMP_SIGNAL, self._file)

    def write(self, slot: int, values: dict[str, object]) -> None:
        with suppress(ValueError):  # closed
            self._map[slot * _SLOT : (slot + 1) * _SLOT] = json.dumps(values).encode()[:_SLOT].ljust(_SLOT)

    def close(self) -> None:
        if self._catches_crashes:
            faulthandler.disable()
        if _DUMP_SIGNAL:
            faulthandler.unregister(_DUMP_SIGNAL)
        self._map.close()
        self._file.close()
        self.remove()

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)


def _oom_kills() -> int:
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


class LocalPeer:
    """Another rank's process on this machine, and its status file."""

    def __init__(self, pid: int, path: str) -> None:
        self.path = Path(path)
        self._oom_kills = _oom_kills()
        try:
            self._process: psutil.Process | None = psutil.Process(pid)  # guards against a reused id
        except psutil.Error:
            self._process = None

    def state(self) -> str:
        try:
            if self._process is None or not self._process.is_running():
                return "gone"
            status = self._process.status()
        except psutil.NoSuchProcess:
            return "gone"
        except psutil.Error:
            return "alive"
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            return "gone"
        return "stopped" if status == psutil.STATUS_STOPPED else "alive"

    def read(self) -> dict[str, Any]:
        """Fields of its Status, and its training thread. Empty once it has exited in order."""
        values: dict[str, Any] = {}
        with suppress(OSError):
            data = self.path.read_bytes()
            for slot in (POSITION, MEMORY):
                with suppress(ValueError):  # caught in the middle of a write
                    values.update(json.loads(data[slot * _SLOT : (slot + 1) * _SLOT]))
        return values

    def stack(self, wake: bool) -> list[str]:
        """Ask a frozen rank for its stack. A stopped one must run for a moment, which only `wake` allows."""
        stopped = self.state() == "stopped"
        if not _DUMP_SIGNAL or self._process is None or (stopped and not wake):
            return []
        with suppress(psutil.Error, OSError):
            before = self.path.stat().st_size
            self._process.send_signal(_DUMP_SIGNAL)
            if stopped:
                self._process.resume()
            deadline = time.monotonic() + 1
            while self.path.stat().st_size == before and time.monotonic() < deadline:
                time.sleep(0.005)
            time.sleep(0.05)
            if stopped:
                self._process.suspend()
            dump = self.path.read_bytes()[before:].decode(errors="replace")
            return stacks.describe(stacks.of_dump(dump, self.read().get("thread", 0)))
        return []

    def explain_death(self, status: Status) -> None:
        """Add what a rank that is gone has left behind."""
        status.was_oom_killed = _oom_kills() > self._oom_kills
        with suppress(OSError):
            dump = self.path.read_bytes()[2 * _SLOT :].decode(errors="replace")
            if crash := re.search(r"Fatal Python error: (.*)", dump):
                frames = stacks.of_dump(dump[crash.end() :], self.read().get("thread", 0))
                status.crash = crash[1]
                status.stack = stacks.describe(frames)
                status.crashed_in = stacks.called(frames)
                status.foreign = stacks.collective_in(frames)

    def end(self) -> None:
        """SIGKILL, since a rank that is stopped or holds the GIL cannot act on SIGTERM."""
        with suppress(psutil.Error):
            if self._process:
                self._process.kill()
        with suppress(OSError):
            self.path.unlink()


class LocalPeers:
    """The job's ranks on this machine, this one included."""

    def __init__(self, store: Store, rank: int, box: StatusFile) -> None:
        self._board = f"machine/{network.machine()}"
        self.by_rank: dict[int, LocalPeer] = {}
        board = store.under(self._board)
        board.set(str(board.add("count")), [rank, os.getpid(), box.path])
        self.refresh(store)

    def refresh(self, store: Store) -> None:
        board = store.under(self._board)
        known = dict(self.by_rank)
        for index in range(len(known) + 1, board.add("count", 0) + 1):
            if not (card := board.peek(str(index), tuple[int, int, str])):
                break
            known[card[0]] = LocalPeer(*card[1:])
        self.by_rank = max(known, self.by_rank, key=len)

    def claim(self, value: dict[str, Any]) -> dict[str, Any]:
        """The first value that any rank of this machine gave. It needs no store."""
        if not self.by_rank:
            return value
        path = Path(f"{next(iter(self.by_rank.values())).path}.first")
        private = lambda name, flags: os.open(name, flags, 0o600)  # noqa: E731
        with suppress(OSError), open(path, "x", encoding="utf-8", opener=private) as file:
            json.dump(value, file)
        for _ in range(20):
            with suppress(OSError, ValueError):  # the winner may still be writing
                return dict(json.loads(path.read_text(encoding="utf-8")))
            time.sleep(0.05)
        return value
