"""The folder in which a command keeps its study, its trials and its result."""

import json
from contextlib import suppress
from pathlib import Path

from hf_ddp_ext import masking

STUDIES = "hf-ddp-studies"
JOURNAL = "study.log"
MARKER = "hf_ddp_ext_study.json"
"""It says which study was last run in the folder, and keeps the folder out of a push."""
FORMAT_VERSION = 1


def prepare(folder: Path, storage: str | None, study_name: str) -> None:
    """Make the folder, and note where its study is. A folder that the user has other files in is not kept from git."""
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        (folder / ".gitignore").write_text("*\n", encoding="utf-8")
    place = storage and (masking.mask(storage) if "://" in storage else str(Path(storage).expanduser().absolute()))
    stored = {"version": FORMAT_VERSION, "storage": place, "study_name": study_name}
    (folder / MARKER).write_text(json.dumps(stored), encoding="utf-8")


def last_study_in(folder: Path) -> tuple[str, str] | None:
    """Return the storage and the name of the study that was last run in a folder."""
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads((folder / MARKER).read_bytes())
        return stored["storage"] or str(folder / JOURNAL), stored["study_name"]
    return None


def newest() -> Path | None:
    markers = list(Path(STUDIES).glob(f"*/{MARKER}"))
    return max(markers, key=lambda marker: marker.stat().st_mtime_ns).parent if markers else None


def last_name_in(storage: str) -> str | None:
    """Return the name of the newest folder's study, if that lies in this storage."""
    folder = newest()
    last = folder and last_study_in(folder)
    return last[1] if last and Path(last[0]).absolute() == Path(storage).absolute() else None
