"""Opening the study."""

import os
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

DEFAULT_STUDY_NAME = "search"
# A job killed while it writes leaves the lock behind. A write takes milliseconds, so this is long enough.
_STALE_LOCK_S = 10
_SQLITE_MAGIC = b"SQLite format 3"


def open_study(direction: Any, storage: Any = None, **options: Any) -> optuna.Study:
    is_path = isinstance(storage, os.PathLike) or (isinstance(storage, str) and "://" not in storage)
    resuming = options.get("load_if_exists")
    if options.get("study_name") is None and (is_path or (resuming and storage is not None)):
        options["study_name"] = DEFAULT_STUDY_NAME  # a random name could never be found again
    if options.get("directions") is None:
        options |= {"directions": list(direction)} if isinstance(direction, list | tuple) else {"direction": direction}
    try:
        study = optuna.create_study(storage=journal(Path(storage)) if is_path else storage, **options)
    except optuna.exceptions.DuplicatedStudyError:
        raise optuna.exceptions.DuplicatedStudyError(
            f"The storage already has a study called {options['study_name']!r}. Pass load_if_exists=True to go on "
            "with it, or another study_name or storage to start a new one."
        ) from None
    wanted = [str(getattr(each, "name", each)).lower() for each in options.get("directions") or [direction]]
    if (stored := [each.name.lower() for each in study.directions]) != wanted:
        raise ValueError(
            f"The stored study {study.study_name!r} has the direction {stored}, but this search asks for {wanted}. "
            "Pass the same direction, or another study_name."
        )
    if any(trial.state != optuna.trial.TrialState.WAITING for trial in study.get_trials(deepcopy=False)):
        study.sampler.reseed_rng()  # a seeded sampler would draw the earlier job's values again
    return study


def journal(path: Path) -> JournalStorage:
    """The default lock is a symbolic link, which needs a privilege on Windows. This one also works on NFSv3."""
    path = path.expanduser()
    if path.is_dir():
        raise ValueError(f"storage={str(path)!r} is a folder. Name a file, such as {str(path / 'study.log')!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = JournalFileOpenLock(str(path), grace_period=_STALE_LOCK_S)
    if path.is_file() and path.stat().st_size:
        _check_and_mend(path, lock)
    return JournalStorage(JournalFileBackend(str(path), lock_obj=lock))


def _check_and_mend(path: Path, lock: JournalFileOpenLock) -> None:
    with path.open("rb") as file:
        start = file.read(len(_SQLITE_MAGIC))
    if not b'{"op_code"'.startswith(start[:10]):
        remedy = f"Use storage='sqlite:///{path}'." if start == _SQLITE_MAGIC else "Name another file."
        raise ValueError(f"storage={str(path)!r} is not an Optuna journal, and has been left as it is. {remedy}")
    lock.acquire()
    try:
        with path.open("r+b") as file:
            # Half a line from a write that was cut short would spoil the next one.
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
    finally:
        lock.release()
