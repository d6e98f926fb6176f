"""Trials' folders. A marker file says whose each one is, so that a study touches only its own."""

import json
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from hf_ddp_ext.search.study.records import TrialRecord

MARKER = "hf_ddp_ext_trial.json"
BEST_MODEL = ".best-model"
"""The folder, inside a trial's own, that holds its final weights for as long as it is the best."""
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Folder:
    """A trial's folder, and the token that it must carry to be touched."""

    name: str
    token: str | None
    root: str | None = None
    """Its `output_dir`, where that is not the same for all trials."""


@dataclass(frozen=True)
class PausedState:
    """The checkpoint that a trial wrote when it paused at a rung."""

    folder: Folder
    rung: int | None
    """None stands for all rungs, when the trial has ended."""


def is_foreign(folder: Path, token: str | None) -> bool:
    """Tell whether another trial has marked the folder. One with no marker is taken for the asking trial's."""
    with suppress(OSError, ValueError, KeyError):
        return bool(json.loads((folder / MARKER).read_text(encoding="utf-8"))["token"] != token)
    return False


def is_free_or_own(folder: Path, token: str) -> bool:
    return not is_foreign(folder, token) if (folder / MARKER).is_file() else not any(folder.glob("checkpoint-*"))


def claim(root: Path, wanted: str, token: str, earlier: Iterable[str], record: Callable[[str], bool]) -> str:
    """Return the folder of an earlier try, or else the first of `wanted`, `wanted-2`, ... that is free."""
    for name in earlier:
        if not is_foreign(root / name, token) and record(name):
            _mark(root / name, token)  # an empty folder was released when the try ended
            return name
    for number in count(1):
        name = wanted if number == 1 else f"{wanted}-{number}"
        folder = root / name
        if any(folder.glob("checkpoint-*")):
            continue
        if _mark(folder, token):
            if record(name):
                break
            release_if_empty(folder)
    return name


def _mark(folder: Path, token: str) -> bool:
    """Return False if the folder has a marker already."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), (folder / MARKER).open("x", encoding="utf-8") as file:
        json.dump({"version": FORMAT_VERSION, "token": token}, file)
        return True
    return False


def release_if_empty(folder: Path) -> None:
    with suppress(OSError):
        for part in folder.glob("trainer-*"):
            with suppress(OSError):
                part.rmdir()
        if [path.name for path in folder.iterdir()] in ([], [MARKER]):
            (folder / MARKER).unlink(missing_ok=True)
            folder.rmdir()


def paused_name(rung: int | str) -> str:
    """Return the name of the folder, inside a trial's own, that holds its state at a rung."""
    return f".paused-{rung}"


def remove_checkpoints(output_dir: str | None, losers: Iterable[Folder]) -> None:
    for loser in losers:
        _remove(output_dir, loser, ["checkpoint-*", ".partial-checkpoint*", paused_name("*")], True)


def remove_models(output_dir: str | None, beaten: Iterable[Folder]) -> None:
    for folder in beaten:
        _remove(output_dir, folder, [BEST_MODEL], True)


def remove_paused(output_dir: str | None, stale: Iterable[PausedState]) -> None:
    for state in stale:
        _remove(output_dir, state.folder, [paused_name("*" if state.rung is None else state.rung)], state.rung is None)


class StaleStates:
    """Removes a paused state that was given up only when the next one is about to be written, or its trial has ended.

    The page cache then reuses the memory at once. A virtual machine hands idle memory back to its host, and writing
    into new memory can take several times as long.
    """

    def __init__(self, output_dir: str | None) -> None:
        self._output_dir = output_dir
        self._waiting: list[PausedState] = []

    def add(self, stale: Sequence[PausedState]) -> None:
        remove_paused(self._output_dir, [state for state in stale if state.rung is None])
        self._waiting += [state for state in stale if state.rung is not None]

    def make_room(self) -> None:
        remove_paused(self._output_dir, self._waiting)
        self._waiting = []


def _remove(output_dir: str | None, owned: Folder, patterns: list[str], has_ended: bool) -> None:
    """Remove things only from a trial's own folder inside its root, whatever names the study holds."""
    root = Path(owned.root or output_dir or "").resolve()
    folder = (root / owned.name).resolve()
    # A root that the study names is trusted only if the folder there proves to be the trial's.
    is_proven = (folder / MARKER).is_file() or (owned.root is None and output_dir is not None)
    if root in folder.parents and is_proven and not is_foreign(folder, owned.token):
        with suppress(FileNotFoundError):  # another host may be removing the same folder
            for path in [path for pattern in patterns for path in folder.rglob(pattern)]:
                shutil.rmtree(path, ignore_errors=True)
        if has_ended:
            release_if_empty(folder)


def of_record(record: TrialRecord) -> list[Folder]:
    """Return the folders that a trial's record names."""
    roots: Sequence[str | None] = record.roots or [None]
    return [Folder(name, record.token, root) for name in record.folders for root in roots]
