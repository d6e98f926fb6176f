"""Scripts refuse an output folder that is not empty, or resume from what they find there. Ours must look new."""

import os
from collections.abc import Callable, Iterator
from functools import partial

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.study import folders

JOURNAL = "study.log"
SWEEP_FILE = "tune-further.yaml"


def hide_our_files(emptied: str | None, patcher: Patcher) -> None:
    """Until `patcher` closes, no listing shows a sweep's own files and folders, and that of `emptied` shows nothing."""
    emptied = emptied and os.path.abspath(emptied)
    patcher.apply(os, "listdir", partial(_list, emptied))
    patcher.apply(os, "scandir", partial(_scan, emptied, os.listdir))


def _shown(folder: object, names: list[str], emptied: str | None) -> list[str]:
    if not isinstance(folder, str | os.PathLike) or not isinstance(path := os.fspath(folder), str):
        return names
    if os.path.abspath(path) == emptied:
        return []
    trials = {name for name in names if name.startswith("run-") and os.path.exists(f"{path}/{name}/{folders.MARKER}")}
    return [name for name in names if name not in trials and not name.startswith((JOURNAL, SWEEP_FILE))]


def _list(emptied: str | None, original: Callable[..., list[str]], path: object = None) -> list[str]:
    return _shown(path, original(path), emptied)


def _scan(
    emptied: str | None,
    listdir: Callable[..., list[str]],
    original: Callable[..., Iterator[object]],
    path: object = None,
) -> Iterator[object]:
    """The iterator cannot be filtered, but it can be used up."""
    entries = original(path)
    if isinstance(path, str | os.PathLike) and not _shown(path, listdir(path), emptied):
        list(entries)
    return entries
