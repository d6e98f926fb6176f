"""Which files of a checkpoint are missing or cut short. Only sizes, headers and small files are read.

A checkpoint lists the files that it had on its disk when it was written. Of one without that list, such as stock's,
we know only what its files' formats tell, and that it needs weights and, beside an optimizer, a schedule.
"""

import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hf_ddp_ext.trainer.checkpoint.resume_state import FILE_PREFIX

FORMAT_VERSION = 1
LIST_FILE = "hf_ddp_ext_files.json"
ARGUMENTS_FILE = "training_args.bin"
_NEVER_LOADED = (LIST_FILE, ARGUMENTS_FILE, "README.md", "zero_to_fp32.py", "user_content.pt", ".owner")
_TOKENIZERS_AND_CONFIGS = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".codes", ".py")
_WEIGHTS = re.compile(
    r".*(\.safetensors|\.index\.json|adapter_config\.json|_model[^/]*\.bin)"
    r"|hf_ddp_ext_weights\.pt|pytorch_model_fsdp.*|global_step.*|latest"
)
_TRAINING_STATE = re.compile(r"optimizer.*|scheduler\.pt|scaler\.pt|rng_state.*")
_LOADED_JSON = re.compile(rf".*config\.json|.*\.index\.json|{FILE_PREFIX}.*")


def write_list(checkpoint: Path) -> None:
    listed = {"version": FORMAT_VERSION, "sizes": _sizes(checkpoint)}
    (checkpoint / LIST_FILE).write_text(json.dumps(listed), encoding="utf-8")


def damaged(checkpoint: Path) -> list[str]:
    """Return the names of the files that are missing or cut short, on this host's disk."""
    sizes = _sizes(checkpoint)
    listed = _read_list(checkpoint)
    if listed is None:
        return _surely_missing(set(sizes)) + [name for name in sizes if _is_complete(checkpoint / name) is False]
    # A callback may have written a file anew, so a shorter one is sound if its format proves that.
    shorter = [name for name, size in listed.items() if sizes.get(name, -1) < size]
    return [name for name in shorter if not _is_complete(checkpoint / name)]


def is_for_weights(name: str) -> bool:
    """Tell whether a file is needed to load the model, and not only to train on."""
    return bool(_WEIGHTS.fullmatch(name))


def _sizes(checkpoint: Path) -> dict[str, int]:
    sizes = {}
    for folder, _, names in os.walk(checkpoint):
        for path in [Path(folder, name) for name in names if name not in _NEVER_LOADED]:
            with suppress(FileNotFoundError):  # it is a broken link, or another rank is removing the checkpoint
                sizes[path.relative_to(checkpoint).as_posix()] = path.stat().st_size
    return sizes


def _read_list(checkpoint: Path) -> dict[str, int] | None:
    with suppress(OSError, ValueError):
        listed = json.loads((checkpoint / LIST_FILE).read_bytes())
        if listed["version"] == FORMAT_VERSION:
            return dict(listed["sizes"])
    return None


def _is_complete(path: Path) -> bool | None:
    """Tell whether a file ends where its format says. Return None if its format does not tell."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):  # this compares the header with the file's length
                return True
        if path.suffix in (".pt", ".pth", ".bin"):
            with path.open("rb") as file:
                return zipfile.is_zipfile(file) if b"PK".startswith(file.read(2)) else None
        if _LOADED_JSON.fullmatch(path.name):
            json.loads(path.read_bytes())
            return True
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    return None


def _surely_missing(names: set[str]) -> list[str]:
    """A subclass may save its weights under any name, so any file that we do not know counts as weights."""
    missing = []
    if all(name.endswith(_TOKENIZERS_AND_CONFIGS) or _TRAINING_STATE.fullmatch(name) for name in names):
        missing.append("model.safetensors")
    if "optimizer.pt" in names and "scheduler.pt" not in names:
        missing.append("scheduler.pt")
    return missing
