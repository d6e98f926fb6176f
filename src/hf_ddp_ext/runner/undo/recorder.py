"""Recording a path, and setting its original aside, before a run changes it."""

import math
import os
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.log import waits
from hf_ddp_ext.runner.undo import undo_list
from hf_ddp_ext.runner.undo.undo_list import ChangedPath, Marker, Stage, UndoList

Change = Literal["replace", "edit", "unlink"]
"""A file is written anew, is changed in place, or only loses or gains its name."""

_WAITS_FOR: dict[Stage, tuple[Stage, ...]] = {
    "preparing": ("writing results",),
    "writing before training": ("writing before training",),
    "training": (),
    "writing results": ("preparing", "writing before training", "writing results"),
}
"""Trials side by side take turns outside training, so that each reads back what it wrote itself."""


@dataclass
class Writer:
    """What one rank of a run needs in order to record its changes."""

    project: str
    marker: str
    command: str
    run: str
    keep_in: str | None
    """The folder that gets what the run has written. It is None for the final run, whose changes stay."""

    def place_for(self, path: str) -> Path:
        """Return where the run keeps what it has written at `path`."""
        assert self.keep_in is not None
        if Path(path).is_relative_to(self.project):
            return Path(self.keep_in, "files", Path(path).relative_to(self.project))
        drive, rest = os.path.splitdrive(path)
        return Path(self.keep_in, "outside", drive.strip(":\\/"), rest.lstrip("\\/"))

    def kept_files(self) -> dict[Path, Path]:
        """Return, for each file that an earlier part of the trial has written, the path that it had."""
        found = {}
        for name in ("files", "outside"):
            top = Path(self.keep_in or "", name)
            for file in (path for path in top.rglob("*") if not path.is_dir()):
                first, *rest = file.relative_to(top).parts
                outside = Path(f"{first}:/" if os.name == "nt" else f"/{first}", *rest)
                found[file] = Path(self.project, first, *rest) if name == "files" else outside
        return found


class Recorder:
    """One process's way to the undo list. All paths are absolute, with the links in their folders resolved."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._project = UndoList.of_project(writer.project)
        self._lists: dict[str, UndoList] = {}

    def before_change(self, path: str, change: Change, is_result: bool) -> None:
        """Return only when the path can be put back. Raise SearchRefused if another command is using it."""
        undo = self._list_for(path)
        if undo is not self._project:
            with self._project.locked():
                self._project.point_to(undo)
        with undo.locked():
            entry = undo.find(path) or self._new_entry(undo, path)
            self._refuse_another_commands(entry, path)
            entry.writers = list(dict.fromkeys([*entry.writers, self._writer.marker]))
            if self._writer.keep_in is None:
                undo.save(entry)
                return
            entry.last_run = self._writer.run
            entry.keep_at = str(self._writer.place_for(path))
            entry.is_result = is_result
            undo.save(entry)
            if entry.was == "file" and not os.path.lexists(undo.original_of(entry)):
                _set_aside(Path(path), undo, undo.original_of(entry), change)
            if change != "unlink":
                _detach(Path(path), undo, keeps_content=change == "edit")

    def _new_entry(self, undo: UndoList, path: str) -> ChangedPath:
        entry = ChangedPath(undo.relative(path), "absent", self._writer.command)
        if self._writer.keep_in is None:
            entry.was = "left to the final run"
        elif os.path.lexists(path):
            entry.mode = os.lstat(path).st_mode
            entry.was = "folder" if stat.S_ISDIR(entry.mode) else "file"
        return entry

    def before_reading(self, path: str) -> bool:
        """Keep a file that another run has written until this one ends. Return whether it is that run's result."""
        undo = self._list_for(path)
        if undo.find(path) is None:
            return False
        with undo.locked():
            entry = undo.find(path)
            if entry is None or entry.was == "left to the final run" or entry.last_run == self._writer.run:
                return False
            self._refuse_another_commands(entry, path)
            entry.writers = list(dict.fromkeys([*entry.writers, self._writer.marker]))
            undo.save(entry)
            return entry.is_result

    def has_written(self, path: str) -> bool:
        """Tell whether any rank of this run was the last to write a path."""
        entry = self._list_for(path).find(path)
        return entry is not None and entry.last_run == self._writer.run

    def _refuse_another_commands(self, entry: ChangedPath, path: str) -> None:
        """Raise if another command uses a file. Both may make a folder, which goes again only if it is empty."""
        if entry.command != self._writer.command and not os.path.isdir(path):
            raise SearchRefused(
                f"Another hf-ddp command is using {path}, so this one stops before it touches that. Run it again when "
                "the other has ended, or let the two scripts write to different places."
            )

    def _list_for(self, path: str) -> UndoList:
        folder = os.path.dirname(path)
        if folder not in self._lists:
            self._lists[folder] = self._project.for_path(path)
        return self._lists[folder]

    def enter(self, stage: Stage, while_waiting: Callable[[], None]) -> None:
        """Wait until this run may go on to a stage, and note that it has."""
        writer = self._writer
        remind_at = time.monotonic() + undo_list.REMIND_AFTER_S
        while True:
            with self._project.locked():
                markers = self._project.markers()
                same_command = [each for each in markers.values() if each.command == writer.command]
                is_admitted = any(each.run == writer.run and each.stage == stage for each in same_command)
                must_wait = any(each.run != writer.run and each.stage in _WAITS_FOR[stage] for each in same_command)
                if is_admitted or not must_wait:
                    own: Marker = markers[Path(writer.marker)]
                    own.stage = stage
                    own.write(Path(writer.marker))
                    return
            if time.monotonic() > remind_at:
                remind_at = math.inf
                waits.warning(
                    "Waiting for another trial, because trials side by side take turns with the project's files. If "
                    "that one is stuck, end it with `hf-ddp study stop --trial N`, or set --trial-timeout."
                )
            while_waiting()
            time.sleep(0.1)


def _set_aside(path: Path, undo: UndoList, original: Path, change: Change) -> None:
    if not os.path.lexists(path):
        return
    try:
        if change == "replace":
            path.rename(original)
        else:
            os.link(path, original, **{"follow_symlinks": False} if os.link in os.supports_follow_symlinks else {})
    except OSError:  # the disk has no hard links
        undo_list.copy_whole(path, original, undo)


def _detach(path: Path, undo: UndoList, keeps_content: bool) -> None:
    """Make sure that a write cannot reach an original through a hard link."""
    if path.is_file() and path.lstat().st_nlink > 1:
        if keeps_content:
            undo_list.copy_whole(path, path, undo)
        else:
            path.unlink()
