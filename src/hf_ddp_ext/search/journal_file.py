"""A study's journal file, with a lock that works everywhere."""

import os
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Literal

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from hf_ddp_ext.log import say_once

# A job killed while it writes leaves the lock behind. A write takes milliseconds, so this is long enough.
_STALE_LOCK_S = 10
_SQLITE_MAGIC = b"SQLite format 3"


def kind_of(path: Path) -> Literal["journal", "sqlite"] | None:
    """Tell by its first bytes what storage a file is. An empty file is a journal with no study yet."""
    with path.open("rb") as file:
        start = file.read(len(_SQLITE_MAGIC))
    return "journal" if b'{"op_code"'.startswith(start[:10]) else "sqlite" if start == _SQLITE_MAGIC else None


def journal(path: Path, progress: Callable[[], None] = lambda: None) -> JournalStorage:
    """The default lock is a symbolic link, which needs a privilege on Windows. This one also works on NFSv3."""
    path = path.expanduser()
    if path.is_dir():
        raise ValueError(f"storage={str(path)!r} is a folder. Name a file, such as {str(path / 'study.log')!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = JournalFileOpenLock(str(path), grace_period=_STALE_LOCK_S)
    if path.is_file():
        _check_and_mend(path, lock, progress)
    return JournalStorage(JournalFileBackend(str(path), lock_obj=lock))


def _check_and_mend(path: Path, lock: JournalFileOpenLock, progress: Callable[[], None]) -> None:
    if (kind := kind_of(path)) != "journal":
        remedy = f"Use storage='sqlite:///{path}'." if kind == "sqlite" else "Name another file."
        raise ValueError(f"storage={str(path)!r} is not an Optuna journal, and has been left as it is. {remedy}")
    with futures.ThreadPoolExecutor(1) as pool:
        taken = pool.submit(lock.acquire)
        for _ in range(2 * _STALE_LOCK_S):  # this wait has a known end, and is no hang
            if futures.wait([taken], timeout=1).done:
                break
            say_once(f"{path} is locked. If a killed job has left the lock, it is removed after {_STALE_LOCK_S} s.")
            progress()
        taken.result()
    try:
        with path.open("r+b") as file:
            # Half a line from a write that was cut short would spoil the next one.
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
            if file.read(1) != b"\n":
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
    finally:
        lock.release()
