"""Keeping this package's files out of a push to the Hub, which uploads nearly all of `output_dir`."""

import copy
import functools
import glob
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import transformers.trainer
from transformers import TrainingArguments

from hf_ddp_ext import masking
from hf_ddp_ext.monitor import report
from hf_ddp_ext.patching import Patcher, apply_for_good
from hf_ddp_ext.search.study import directory, folders
from hf_ddp_ext.search.study.describe import PAGE_MARK

T = TypeVar("T")

_FILES = (report.FILE_NAME, f".{report.FILE_NAME}.*", folders.MARKER)
_FOLDERS = (folders.paused_name("[0-9]*"), ".partial-checkpoint*", ".best-model*", ".hf-ddp-*")
_STUDY_ENDINGS = ("", ".lock*", "-journal", "-wal", "-shm")


def push(original: Callable[..., T], *args: object, **kwargs: object) -> T:
    """Surround a method of Trainer that uploads folders."""
    masking.remember(kwargs)
    module = transformers.trainer
    with Patcher() as patcher:
        patcher.apply(module if hasattr(module, "upload_folder") else module.hf_api(), "upload_folder", _upload_folder)
        return original(*args, **kwargs)


@functools.cache
def leave_out_own_files() -> None:
    """Do the same for a script's own uploads, from now on."""
    for owner in (huggingface_hub.HfApi, huggingface_hub.hf_api):  # the module's function is bound already
        apply_for_good(owner, "upload_folder", _upload_folder)


def save_without_token(original: Callable[..., None], obj: object, *args: object, **kwargs: object) -> None:
    """Stand in for `torch.save`. A push publishes training_args.bin, in which stock leaves the Hub's token."""
    if isinstance(obj, TrainingArguments):
        obj = copy.copy(obj)
        vars(obj).update({name: None for name in ("hub_token", "push_to_hub_token") if name in vars(obj)})
    original(obj, *args, **kwargs)


def _upload_folder(
    stock: Callable[..., object],
    *api: object,
    folder_path: str,
    ignore_patterns: Sequence[str] | str | None = None,
    **kw: Any,
) -> object:
    given = [ignore_patterns] if isinstance(ignore_patterns, str) else ignore_patterns or []
    return stock(
        *api, folder_path=folder_path, ignore_patterns=[*given, *_own_files(Path(folder_path).expanduser())], **kw
    )


def _own_files(folder: Path) -> list[str]:
    """Return patterns rather than paths, since an upload in the background lists the folder later."""
    names = [*_FILES, *(f"{name}/*" for name in _FOLDERS)]
    patterns = [start + name for name in names for start in ("", "*/")]
    for marker in folder.glob(f"*/**/{directory.MARKER}"):
        patterns.append(f"{glob.escape(marker.parent.relative_to(folder).as_posix())}/*")
    for path in filter(_holds_a_study, folder.glob("**/*")):
        study = glob.escape(path.relative_to(folder).as_posix())
        patterns += [study + ending for ending in _STUDY_ENDINGS]
    return patterns


def _holds_a_study(path: Path) -> bool:
    """Tell by its content whether a file is a study or its HTML report, which may have any names."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:  # it has just been removed, or the upload cannot read it either
        return False
    if start.startswith(b"SQLite format 3\0"):
        return _has_optuna_tables(path)
    return start.lstrip().startswith(b'{"op_code"') or PAGE_MARK.encode() in start


def _has_optuna_tables(path: Path) -> bool:
    # Opened as immutable, a database gets no lock and no files beside it, but its write-ahead log is not read.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as database:
            return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'study_directions'").fetchall())
    except sqlite3.Error:  # it is being written, as the study of a running search is
        return True
