"""A study's journal file, with a lock that works everywhere, and safe from writes that are cut short."""

import errno
import io
import json
import os
import re
import time
from collections.abc import Callable, Generator
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, Protocol

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from hf_ddp_ext.errors import DamagedJournal
from hf_ddp_ext.log import say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat

# A job killed while it writes leaves the lock behind. This is Optuna's own limit, which other writers count on.
_STALE_LOCK_S = 30
_FULL_DISK_PATIENCE_S = 15.0
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SQLITE_MAGIC = b"SQLite format 3"
_RECORD_START = b'{"op_code"'


class _Lock(Protocol):
    def acquire(self) -> bool: ...
    def release(self) -> None: ...


def kind_of(path: Path) -> Literal["journal", "sqlite"] | None:
    """Tell by its first bytes what storage a file is. An empty file is a journal with no study yet."""
    with path.open("rb") as file:
        start = file.read(4096)
    return "journal" if _begins_a_record(start) else "sqlite" if start.startswith(_SQLITE_MAGIC) else None


def journal(path: Path, progress: Callable[[], None] = lambda: None) -> JournalStorage:
    """The default lock is a symbolic link, which needs a privilege on Windows. This one also works on NFSv3."""
    path = path.expanduser()
    if path.is_dir():
        raise ValueError(f"storage={str(path)!r} is a folder. Name a file, such as {str(path / 'study.log')!r}.")
    if path.is_file() and (kind := kind_of(path)) != "journal":
        remedy = f"Use storage='sqlite:///{path}'." if kind == "sqlite" else "Name another file."
        raise ValueError(f"storage={str(path)!r} is not an Optuna journal, and has been left as it is. {remedy}")
    path.parent.mkdir(parents=True, exist_ok=True)
    backend = WholeRecords(path, JournalFileOpenLock(str(path), grace_period=_STALE_LOCK_S))
    backend.mend(progress)
    return JournalStorage(backend)


def read_only(path: Path) -> JournalStorage:
    """A reader takes no lock and mends nothing, so it needs no right to write and never holds up a search."""
    return JournalStorage(WholeRecords(path, JournalFileOpenLock(str(path))))


def protect(storage: object, patcher: Patcher, progress: Callable[[], None]) -> None:
    """Until `patcher` closes, read and write a user's journal, or that of a user's study, as we do our own."""
    if found := compat.plain_journal(storage):
        holder, path, lock = found
        backend = WholeRecords(path, lock)
        backend.mend(progress)
        compat.replace_backend(holder, backend, patcher)


class WholeRecords(JournalFileBackend):
    """Optuna's file format. A record is written whole or not at all, and another writer's half line is passed over."""

    def __init__(self, path: Path, lock: _Lock) -> None:
        super().__init__(str(path), lock)  # type: ignore[arg-type]
        self._path = path
        self._write_lock = lock
        self._records_read = self._bytes_read = self._sound_bytes = 0
        self._full_since: float | None = None

    def read_logs(self, log_number_from: int) -> Generator[dict[str, Any], None, None]:
        if log_number_from < self._records_read:
            self._records_read = self._bytes_read = 0
        for line in self._finished_lines():
            try:
                records = [json.loads(line)]
            except ValueError:
                records = [json.loads(record) for record in self._salvage(line)]
            yield from records[max(0, log_number_from - self._records_read) :]
            self._records_read += len(records)
            self._bytes_read += len(line)

    def _finished_lines(self) -> list[bytes]:
        """A file that has vanished has none, so that the search can end in order and name that as the cause."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            return [line for line in io.BytesIO(file.read()) if line.endswith(b"\n")]
        return []

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Wait for a while if the disk is full. When it has been full for longer than that, raise at once."""
        data = "".join(json.dumps(log, separators=(",", ":")) + "\n" for log in logs).encode()
        while True:
            try:
                self._write_lock.acquire()
                self._append_and_release(data)
                break
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                self._full_since = self._full_since or time.monotonic()
                if time.monotonic() - self._full_since >= _FULL_DISK_PATIENCE_S:
                    raise
            say_once(f"The disk that holds {self._path} is full. Waiting up to {_FULL_DISK_PATIENCE_S:g} s for room.")
            time.sleep(0.1)
        self._full_since = None

    def mend(self, progress: Callable[[], None]) -> None:
        """Remove what cut writes have left, so that plain Optuna can open the file."""
        with futures.ThreadPoolExecutor(1) as pool:
            taken = pool.submit(self._write_lock.acquire)
            for _ in range(2 * _STALE_LOCK_S):  # this wait has a known end, and is no hang
                if futures.wait([taken], timeout=1).done:
                    break
                say_once(
                    f"{self._path} is locked. If a killed job has left the lock, it is removed in {_STALE_LOCK_S} s."
                )
                progress()
            taken.result()
        self._append_and_release(b"")

    def _append_and_release(self, data: bytes) -> None:
        try:
            with self._path.open("r+b", buffering=0) as file:
                self._mend_new_lines(file)
                _append(file, data)
            self._sound_bytes += len(data)
        finally:
            self._write_lock.release()

    def _mend_new_lines(self, file: BinaryIO) -> None:
        """Mend what others have written since our last write. No record moves, since readers keep their offsets."""
        file.seek(self._sound_bytes)
        for line in io.BytesIO(file.read()):
            mended = line if _is_sound(line) else _in_place_of(line, self._salvage(line))
            if mended != line:
                file.seek(self._sound_bytes)
                file.write(mended[: len(line)])
                _append(file, mended[len(line) :])  # the file's last record may lack only its line's end
            self._sound_bytes += len(mended)

    def _salvage(self, line: bytes) -> list[bytes]:
        """Return the whole records in a line that is not sound."""
        records = _whole_records(line)
        if line.endswith(b"\n") and not (records or _begins_a_record(line)):
            raise DamagedJournal(
                f"A line of the journal {self._path} is damaged: {line[:60]!r}. Remove it, or restore the file."
            )
        return records


def _is_sound(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return line.endswith(b"\n")


def _begins_a_record(line: bytes) -> bool:
    before_next = line.strip().partition(_RECORD_START)[0]
    return all(_RECORD_START.startswith(b"{" + part) for part in before_next.split(b"{"))


def _whole_records(line: bytes) -> list[bytes]:
    text = line.decode("latin-1")  # in this encoding, each byte is one character
    records = []
    end = 0
    while (start := line.find(_RECORD_START, end)) >= 0:
        end = start + 1
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(text, start)
            if "worker_id" in value:  # otherwise it is a user's attribute inside half a record
                records.append(line[start:stop])
                end = stop
    return records


def _in_place_of(line: bytes, records: list[bytes]) -> bytes:
    """Return the records as lines that take just the room of the damaged one. JSON allows blanks before a value."""
    # A record that lacks only its line's end makes room for it in its writer's id, which no other reader uses.
    *cut, last = records or [b""]
    lines = [re.sub(rb'("worker_id": ?")[^"]', rb"\1", record, count=1) for record in cut]
    return b"".join(record + b"\n" for record in (*lines, last) if record).rjust(len(line))


def _append(file: BinaryIO, data: bytes) -> None:
    end = file.seek(0, os.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        file.truncate(end)
        raise
