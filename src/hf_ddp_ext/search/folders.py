"""Trials' folders. A marker file says whose each one is, so that a study touches only its own."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from hf_ddp_ext.search.messages import Folder

MARKER = "hf_ddp_ext_trial.json"
FORMAT_VERSION = 1


def is_foreign(folder: Path, token: str | None) -> bool:
    """Tell whether another trial has marked the folder. One with no marker is taken for the asking trial's."""
    with suppress(OSError, ValueError, KeyError):
        return bool(json.loads((folder / MARKER).read_text(encoding="utf-8"))["token"] != token)
    return False


def claim(root: Path, wanted: str, token: str, earlier: Iterable[str], record: Callable[[str], bool]) -> str:
    """Return the folder of an earlier try, or else the first of `wanted`, `wanted-2`, ... that is free."""
    for name in earlier:
        if not is_foreign(root / name, token) and record(name):
            return name
    for number in count(1):
        name = wanted if number == 1 else f"{wanted}-{number}"
        folder = root / name
        if any(folder.glob("checkpoint-*")):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            with (folder / MARKER).open("x", encoding="utf-8") as file:
                json.dump({"version": FORMAT_VERSION, "token": token}, file)
            if record(name):
                break
            release_if_empty(folder)
    return name


def release_if_empty(folder: Path) -> None:
    with suppress(OSError):
        for part in folder.glob("trainer-*"):
            with suppress(OSError):
                part.rmdir()
        if [path.name for path in folder.iterdir()] in ([], [MARKER]):
            (folder / MARKER).unlink(missing_ok=True)
            folder.rmdir()


def remove_checkpoints(output_dir: str | None, losers: Iterable[Folder]) -> None:
    """Remove only checkpoints, and only from a trial's own folder inside its root, whatever names the study holds."""
    for loser in losers:
        root = Path(loser.root or output_dir or "").resolve()
        folder = (root / loser.name).resolve()
        # A root that the study names is trusted only if the folder there proves to be the trial's.
        is_proven = (folder / MARKER).is_file() or (loser.root is None and output_dir is not None)
        if root in folder.parents and is_proven and not is_foreign(folder, loser.token):
            with suppress(FileNotFoundError):  # another host may be removing the same folder
                for place in (folder, *folder.glob("trainer-*")):
                    for checkpoint in [*place.glob("checkpoint-*"), *place.glob(".partial-checkpoint*")]:
                        shutil.rmtree(checkpoint, ignore_errors=True)
            release_if_empty(folder)
