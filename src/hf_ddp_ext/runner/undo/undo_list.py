"""The undo list on disk: one entry for each changed path, with its original, and a marker for each running writer."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from filelock import AcquireReturnProxy, BaseFileLock, FileLock, Timeout

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import waits
from hf_ddp_ext.search.study import jobs

NAME = ".hf-ddp-undo"
FORMAT_VERSION = 1
REMIND_AFTER_S = 20.0
_SILENT_S = 30.0
"""A writer on another host has died if its marker has not been touched for this long."""

Stage = Literal["preparing", "writing before training", "training", "writing results"]


@dataclass
class ChangedPath:
    """What one path was before the first run changed it."""

    path: str
    """From the folder that holds the list, so that a project can be moved with it."""
    was: Literal["absent", "file", "folder", "left to the final run"]
    command: str
    mode: int = 0o777
    writers: list[str] = field(default_factory=list)
    """The markers of the runs that use it."""
    last_run: str = ""
    keep_at: str = ""
    """Where the last writer keeps what it wrote."""
    is_result: bool = False
    """It was written after a training had begun."""
    version: int = FORMAT_VERSION


@dataclass
class Marker:
    """One rank of a run. Its agent touches the file all the time, so the file's date is that of a kill."""

    command: str
    run: str
    agent: dict[str, object]
    stage: Stage | None = None

    @classmethod
    def read(cls, path: Path) -> "Marker | None":
        with suppress(FileNotFoundError):
            return cls(**json.loads(path.read_bytes()))
        return None

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self)))

    def is_alive(self, path: Path, command: str) -> bool:
        """Tell whether its agent lives, as far as a process of `command` can know."""
        known = True if self.command == command else jobs.is_known_alive(self.agent)
        return time.time() - touched_at(path) < _SILENT_S if known is None else known


class UndoList:
    """A hidden folder with the entries of one project, or of the other paths on one disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of_project(cls, project: str) -> "UndoList":
        return cls(Path(project, NAME))

    def for_path(self, path: str) -> "UndoList":
        """Return the list on the path's own disk, where setting a file aside costs no copy.

        It lies as high up as it may, because scripts clear and list the folders that they write in.
        """
        above = [folder for folder in Path(path).parents if folder.is_dir()]
        top = next((place for place, folder in enumerate(above) if os.path.ismount(folder)), len(above) - 1)
        on_same_disk = above[: top + 1]
        if self.folder.parent in on_same_disk:
            return self
        user = os.getuid() if hasattr(os, "getuid") else 0
        for folder in reversed(on_same_disk):
            place = folder / f"{NAME}-{user}"
            if os.access(folder, os.W_OK) and (not os.path.lexists(place) or place.lstat().st_uid == user):
                return UndoList(place)
        return self

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the list's lock. If the list is empty afterwards, its folder goes."""
        path = self.folder / "lock"
        while True:
            with suppress(FileExistsError):  # `exist_ok` would raise if the folder were removed at that moment
                self.folder.mkdir(mode=0o700)
            with ExitStack() as held:
                try:
                    witness = held.enter_context(path.open("a"))
                    held.enter_context(_acquired(FileLock(path)))
                    if not os.path.samestat(os.fstat(witness.fileno()), path.stat()):
                        continue
                except FileNotFoundError:
                    continue  # the last holder has removed the folder while we waited
                held.callback(self._remove_if_empty)
                yield
            if os.name == "nt":  # there an open file cannot be removed, which also protects another holder
                self._remove_if_empty()
            return

    def _remove_if_empty(self) -> None:
        with suppress(OSError), os.scandir(self.folder) as found:
            if all(each.name in ("lock", ".gitignore") for each in found):
                for name in (".gitignore", "lock"):
                    (self.folder / name).unlink(missing_ok=True)
                self.folder.rmdir()

    # Entries.

    def relative(self, path: str) -> str:
        return (
            str(Path(path).relative_to(self.folder.parent)) if Path(path).is_relative_to(self.folder.parent) else path
        )

    def absolute(self, entry: ChangedPath) -> Path:
        return self.folder.parent / entry.path

    def original_of(self, entry: ChangedPath) -> Path:
        return self._file(entry.path, "original")

    def find(self, path: str) -> ChangedPath | None:
        return _read_entry(self._file(self.relative(path), "entry"))

    def entries(self) -> list[ChangedPath]:
        return [entry for file in self.folder.glob("*.entry") if (entry := _read_entry(file))]

    def save(self, entry: ChangedPath) -> None:
        write_whole(self._file(entry.path, "entry"), json.dumps(asdict(entry)))

    def drop(self, entry: ChangedPath) -> None:
        self._file(entry.path, "entry").unlink(missing_ok=True)

    def _file(self, name: str, kind: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(os.path.normcase(name))).hexdigest()[:32]}.{kind}"

    # What only a project's list has.

    def markers(self) -> dict[Path, Marker]:
        return {path: marker for path in self.folder.glob("*.marker") if (marker := Marker.read(path))}

    def point_to(self, other: "UndoList") -> None:
        """Note that this project has entries in another list."""
        pointer = self._file(str(other.folder), "pointer")
        if not pointer.exists():
            write_whole(pointer, json.dumps(str(other.folder)))

    def pointers(self) -> dict[Path, "UndoList"]:
        return {file: UndoList(Path(json.loads(file.read_bytes()))) for file in self.folder.glob("*.pointer")}


def _acquired(lock: BaseFileLock) -> AcquireReturnProxy:
    """Wait for the lock, and say so. Its holder may be copying a large file, and lets go of it if it dies."""
    while True:
        with suppress(Timeout):
            return lock.acquire(REMIND_AFTER_S, poll_interval=0.01)
        waits.warning(
            f"Waiting for {lock.lock_file}, which another hf-ddp process holds while it sets files aside or puts them "
            "back. If that process is suspended, let it go on, or end it."
        )


def _read_entry(file: Path) -> ChangedPath | None:
    try:
        stored = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stored["version"] > FORMAT_VERSION:
        raise SetupError(f"{file.parent} was written by a newer hf_ddp_ext. Upgrade, to get the files in it back.")
    return ChangedPath(**stored)


def touched_at(path: Path) -> float:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0.0


@contextmanager
def _moved_to(path: Path, list_folder: Path) -> Iterator[Path]:
    """Yield a place in a list's folder to write in, so that `path` is never half written."""
    partial = list_folder / f"{uuid.uuid4().hex}.partial"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with _moved_to(path, path.parent) as partial:
        partial.write_text(text, encoding="utf-8")


def copy_whole(source: Path, path: Path, undo: UndoList) -> None:
    with _moved_to(path, undo.folder) as partial:
        shutil.copy2(source, partial, follow_symlinks=False)
