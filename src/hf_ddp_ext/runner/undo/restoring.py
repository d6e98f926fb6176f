"""Putting the user's files back when a run has ended, or when a later command finds that it was killed."""

import os
import shutil
import stat
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from hf_ddp_ext.log import logger
from hf_ddp_ext.runner.undo import undo_list
from hf_ddp_ext.runner.undo.recorder import Writer
from hf_ddp_ext.runner.undo.undo_list import ChangedPath, Marker, UndoList
from hf_ddp_ext.search.study import jobs

ORIGINALS = ".hf-ddp-originals"
"""The folder, beside a file that is the user's newer work, in which the earlier file is left."""
_BEAT_S = 0.1
_SLACK_S = 0.5
"""A run may have written for this long after the last beat."""


def home_of_list() -> str:
    """Return the folder that has the undo list of the project in the current folder."""
    return os.path.realpath(os.getcwd() if os.access(os.getcwd(), os.W_OK) else Path.home())


@contextmanager
def running(project: str, command: str, run: str, keep_in: str | None) -> Iterator[Writer]:
    """Surround one rank of a run, in its agent. Its process must have ended before this does."""
    undo = UndoList.of_project(project)
    marker = undo.folder / f"{uuid.uuid4().hex}.marker"
    put_back(project, command)
    with undo.locked():
        (undo.folder / ".gitignore").write_text("*\n", encoding="utf-8")
        Marker(command, run, jobs.own_process()).write(marker)
    is_over = threading.Event()

    def beat() -> None:
        while not is_over.wait(_BEAT_S):
            with suppress(OSError):
                os.utime(marker)

    heart = threading.Thread(target=beat, name="hf_ddp_ext-undo", daemon=True)
    heart.start()
    try:
        yield Writer(project, str(marker), command, run, keep_in)
    finally:
        is_over.set()
        heart.join()
        try:
            put_back(project, command, ended=marker)
        finally:
            marker.unlink(missing_ok=True)


def put_back(project: str, command: str = "", ended: Path | None = None) -> None:
    """Restore each path that no living run uses. `ended` is the marker of a run that has just ended in order."""
    own = UndoList.of_project(project)
    if not own.folder.is_dir():
        return
    with own.locked():
        markers = own.markers()
        gone = [path for path, marker in markers.items() if path == ended or not marker.is_alive(path, command)]
        busy = {marker.command for path, marker in markers.items() if path not in gone}
        pointers = own.pointers()
        others = sorted((each for each in pointers.values() if each.folder.is_dir()), key=lambda each: each.folder)
        with ExitStack() as locks:
            for other in others:
                locks.enter_context(other.locked())
            _restore([(undo, entry) for undo in (own, *others) for entry in _due(undo, command, ended, busy)], command)
        if not markers.keys() - gone:
            for pointer in pointers:
                pointer.unlink()
        for path in gone:
            path.unlink(missing_ok=True)
        if not busy:
            for partial in own.folder.glob("*.partial"):
                partial.unlink()


def _due(undo: UndoList, command: str, ended: Path | None, busy: set[str]) -> list[ChangedPath]:
    """Return the entries that no run uses. The `busy` commands still have runs, which count on their new folders."""
    entries = undo.entries()
    markers = {Path(name): Marker.read(Path(name)) for entry in entries for name in entry.writers}
    living = {path for path, marker in markers.items() if marker and path != ended and marker.is_alive(path, command)}
    due = [entry for entry in entries if living.isdisjoint(map(Path, entry.writers))]
    return [entry for entry in due if not (entry.command in busy and _is_new_folder(undo, entry))]


def _restore(due: list[tuple[UndoList, ChangedPath]], command: str) -> None:
    """Put these paths back, and take them off their lists."""
    due = sorted(due, key=lambda each: len(each[0].absolute(each[1]).parts))
    changed = [(undo, entry) for undo, entry in due if entry.was != "left to the final run"]
    # These are all judged first, since moving a file changes the date of its hard links, on any list.
    trials_own = [(undo, entry) for undo, entry in changed if not _is_newer_work(undo.absolute(entry), entry, command)]
    for undo, entry in reversed(trials_own):
        _take_away(undo, entry)
    for undo, entry in changed:
        _bring_back(undo, entry)
        undo.drop(entry)
    for undo, entry in due:
        undo.drop(entry)


def _is_new_folder(undo: UndoList, entry: ChangedPath) -> bool:
    return entry.was == "absent" and undo.absolute(entry).is_dir()


def _is_newer_work(path: Path, entry: ChangedPath, command: str) -> bool:
    """Tell whether a file has changed since the command that wrote it was killed."""
    if entry.command == command or not os.path.lexists(path) or stat.S_ISDIR(path.lstat().st_mode):
        return False
    killed_at = max(undo_list.touched_at(Path(marker)) for marker in entry.writers)
    return max(path.lstat().st_mtime, path.lstat().st_ctime) > killed_at + _SLACK_S


def _take_away(undo: UndoList, entry: ChangedPath) -> None:
    """Move what a run has left at a path into its own folder."""
    path = undo.absolute(entry)
    original = undo.original_of(entry)
    if not os.path.lexists(path) or os.path.realpath(path.parent) != str(path.parent):
        return
    if stat.S_ISDIR(path.lstat().st_mode):
        if entry.was != "folder":
            with suppress(OSError):  # something that we did not hear of has written there
                path.rmdir()
        return
    if entry.was == "file" and (not os.path.lexists(original) or _is_same_file(path, original)):
        return  # the run never got as far as changing it
    kept = Path(entry.keep_at)
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.unlink(missing_ok=True)
        shutil.move(path, kept)
    except OSError:  # the disk is full, and the user's file matters more
        path.unlink(missing_ok=True)


def _bring_back(undo: UndoList, entry: ChangedPath) -> None:
    path = undo.absolute(entry)
    original = undo.original_of(entry)
    if entry.was == "folder" and not os.path.lexists(path):
        path.mkdir(parents=True)
        path.chmod(stat.S_IMODE(entry.mode))
    if not os.path.lexists(original):
        return
    if not os.path.lexists(path):
        home = _nearest_folder(path)
        shutil.move(original, path if home == path.parent else _beside(home, path))
    elif _is_same_file(path, original):
        original.unlink()
    else:
        shutil.move(original, _beside(path.parent, path))


def _nearest_folder(path: Path) -> Path:
    """Make the path's folder if it can be made, and return the nearest one that exists."""
    with suppress(FileExistsError, NotADirectoryError):
        path.parent.mkdir(parents=True, exist_ok=True)
    return next(folder for folder in path.parents if folder.is_dir())


def _beside(folder: Path, path: Path) -> Path:
    """Return a free place for an original whose own is taken, and tell the user of it."""
    (folder / ORIGINALS).mkdir(exist_ok=True)
    places = (folder / ORIGINALS / (f"{number}-{path.name}" if number else path.name) for number in count())
    place = next(each for each in places if not os.path.lexists(each))
    logger.warning(f"{path} has changed since a trial set it aside, so it stays. The earlier file is now {place}.")
    return place


def _is_same_file(one: Path, other: Path) -> bool:
    return os.path.samestat(one.lstat(), other.lstat())
