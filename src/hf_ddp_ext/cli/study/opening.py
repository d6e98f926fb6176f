"""Finding the study that the command line names. Nothing is created, and looking changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, RDBStorage
from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError

from hf_ddp_ext.cli.study.usage import UsageError
from hf_ddp_ext.errors import DamagedJournal
from hf_ddp_ext.log import nearest
from hf_ddp_ext.search.study import directory, journal_file
from hf_ddp_ext.search.study.describe import short

CONNECT_LIMIT_S = 10
_SUFFIXES = (".log", ".journal", ".db", ".sqlite", ".sqlite3")


@contextmanager
def existing_study(location: str | None, name: str | None, writing: bool) -> Iterator[optuna.Study]:
    """Open a study, and turn the faults of its storage into one message for as long as it is in use."""
    folder = directory.newest() if location is None else Path(location).expanduser()
    if folder is None:
        raise UsageError(f"There is no study in {directory.STUDIES} here. Name its storage.")
    location, last_run = directory.last_study_in(folder) or (location or str(folder), None)
    last_run = last_run or directory.last_name_in(location)
    try:
        storage = _database(_url(location)) if "://" in location else _file(Path(location).expanduser(), writing)
        names = optuna.get_all_study_names(storage)
        yield optuna.load_study(
            study_name=_choose(names, name or (last_run if last_run in names else None)), storage=storage
        )
    except DamagedJournal as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error}. Check the path and its permissions.") from None
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        cause = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
        reason = str(getattr(cause, "orig", None) or cause).strip().partition("\n")[0]
        raise UsageError(
            f"The database cannot be used: {short(reason, 300)}. Check the URL, and that Optuna has written to it."
        ) from None


def _file(path: Path, writing: bool) -> BaseStorage:
    if path.is_dir():
        path = _only_storage_in(path)
    if not path.is_file():
        raise UsageError(f"There is no file at {str(path)!r}. Name what the search was given as its storage.")
    kind = journal_file.kind_of(path)
    if kind is None:
        raise UsageError(f"{str(path)!r} is neither an Optuna journal nor an SQLite database. Name another file.")
    if kind == "sqlite":
        return _database(URL.create("sqlite", database=str(path)))
    return journal_file.journal(path) if writing else journal_file.read_only(path)


def _only_storage_in(folder: Path) -> Path:
    files = [path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES and path.is_file()]
    found = [path for path in files if path.stat().st_size and journal_file.kind_of(path)]
    if len(found) != 1:
        held = f"several storages: {', '.join(repr(path.name) for path in found)}" if found else "no study"
        raise UsageError(f"The folder {str(folder)!r} holds {held}. Name the study's file.")
    return found[0]


def _url(location: str) -> URL:
    try:
        return make_url(location)
    except (ValueError, SQLAlchemyError):  # their messages may hold the password
        raise UsageError("STORAGE is not a database URL. Write it as postgresql://USER@HOST:PORT/NAME.") from None


def _database(url: URL) -> BaseStorage:
    backend = url.get_backend_name()
    if backend == "sqlite" and "uri" not in url.query and not Path(url.database or "").is_file():
        raise UsageError(f"There is no file at {url.database!r}. An absolute path needs four slashes: sqlite:////.")
    may_hang = backend in ("postgresql", "mysql", "mariadb") and "connect_timeout" not in url.query
    options = {"connect_args": {"connect_timeout": CONNECT_LIMIT_S}} if may_hang else {}
    try:
        return RDBStorage(url.render_as_string(hide_password=False), options, skip_table_creation=True)
    except ImportError as error:
        raise UsageError(f"The driver for {backend} is missing ({error.__cause__ or error}). Install it.") from None
    except RuntimeError as error:  # another version of Optuna wrote it, and the message says how to upgrade
        raise UsageError(str(error)) from None


def _choose(names: list[str], name: str | None) -> str:
    if not names:
        raise UsageError("The storage holds no study yet. If the search has just been started, try again.")
    if name in names or (name is None and len(names) == 1):
        return name or names[0]
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    if name is None:
        raise UsageError(f"The storage holds {len(names)} studies: {listed}. Choose one with --study-name.")
    raise UsageError(f"There is no study called {name!r}.{nearest(name, names)} The storage holds {listed}.")
