"""Which files of a checkpoint are missing or cut short. Only sizes, headers and small files are read.

A checkpoint lists the files that it had on its disk when it was written. For one without that list, such as stock's,
the files that are there tell which others must be.
"""

import filecmp
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from hf_ddp_ext.trainer.resume_state import FILE_PREFIX

FORMAT_VERSION = 1
LIST_FILE = "hf_ddp_ext_files.json"
ARGUMENTS_FILE = "training_args.bin"
_ANY_WEIGHTS = "model.safetensors"
_NEVER_LOADED = (ARGUMENTS_FILE, "README.md", "zero_to_fp32.py", "user_content.pt", ".owner")
_TOKENIZERS_AND_CONFIGS = (".json", ".txt", ".jinja", ".model", ".spm", ".tiktoken", ".codes", ".py")
_WEIGHTS = re.compile(
    r".*(\.safetensors|\.index\.json|adapter_config\.json|_model[^/]*\.bin)"
    r"|hf_ddp_ext_weights\.pt|pytorch_model_fsdp.*|global_step.*|latest"
)
_TRAINING_STATE = re.compile(rf"optimizer.*|scheduler\.pt|scaler\.pt|rng_state.*|{FILE_PREFIX}.*")
_LOADED_JSON = re.compile(rf"(adapter_)?config\.json|.*\.index\.json|{FILE_PREFIX}.*")


def write_list(checkpoint: Path) -> None:
    listed = {"version": FORMAT_VERSION, "sizes": _sizes(checkpoint)}
    (checkpoint / LIST_FILE).write_text(json.dumps(listed), encoding="utf-8")


def damaged(checkpoint: Path, rank: int | None = None) -> list[str]:
    """Return the names of the files that are missing or cut short, on this host's disk. `rank` wants to resume."""
    sizes, listed = _sizes(checkpoint), _read_list(checkpoint)
    if listed is not None:
        # A callback may have written a file anew, so a shorter one is sound if its format proves that.
        shorter = [name for name, size in listed.items() if sizes.get(name, -1) < size]
        return [name for name in shorter if name not in sizes or not _is_complete(checkpoint / name)]
    cut = {name for name in sizes if _is_complete(checkpoint / name) is False}
    needed = {
        *_needed_weights(checkpoint, set(sizes) - cut),
        *_needed_state(set(sizes), rank),
        *_needed_by_deepspeed(checkpoint, set(sizes)),
        *_held_by_twin(checkpoint),
    }
    return sorted(cut | (needed - set(sizes)) | set(_damaged_fsdp_parts(checkpoint, sizes)))


def is_for_weights(name: str) -> bool:
    """Tell whether a file is needed to load the model, and not only to train on."""
    return bool(_WEIGHTS.fullmatch(name))


def _sizes(checkpoint: Path) -> dict[str, int]:
    sizes = {}
    for folder, _, names in os.walk(checkpoint):
        for path in [Path(folder, name) for name in names if name not in (LIST_FILE, *_NEVER_LOADED)]:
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
        if path.name == "latest":  # DeepSpeed names the folder of its files there
            return path.read_text().strip() in os.listdir(path.parent)
        if _LOADED_JSON.fullmatch(path.name):
            json.loads(path.read_bytes())
            return True
    except (FileNotFoundError, ValueError, SafetensorError):
        return False
    return None


# What a checkpoint without a list must have.


def _needed_weights(checkpoint: Path, sound: set[str]) -> Iterator[str]:
    others = [name for name in sound if not _TRAINING_STATE.fullmatch(name) and not name.startswith("hf_ddp_ext")]
    if all(name.endswith(_TOKENIZERS_AND_CONFIGS) for name in others):
        yield _ANY_WEIGHTS
    for name in others:
        if name.endswith(".index.json"):
            shards = json.loads((checkpoint / name).read_bytes()).get("weight_map", {}).values()
            yield from (Path(name).with_name(shard).as_posix() for shard in shards)
        elif shard := re.fullmatch(r"(.*model)-\d{5}-of-\d{5}(\.safetensors|\.bin)", name):
            yield f"{shard[1]}{shard[2]}.index.json"
        elif adapter := re.fullmatch(r"(.*)adapter_model\.(safetensors|bin)", name):
            yield f"{adapter[1]}adapter_config.json"
        elif (adapter := re.fullmatch(r"(.*)adapter_config\.json", name)) and (
            f"{adapter[1]}adapter_model.bin" not in sound
        ):
            yield f"{adapter[1]}adapter_model.safetensors"


def _needed_state(names: set[str], rank: int | None) -> Iterator[str]:
    """A checkpoint has all that it takes to train on, or none of it, as after `save_only_model`."""
    has_optimizer = any("optimizer" in name for name in names)
    is_deepspeeds = any(name.startswith("global_step") for name in names)
    random_ranks, bookmark_ranks = _ranks_in(names, "rng_state"), _ranks_in(names, FILE_PREFIX)
    if not (has_optimizer or random_ranks or "scheduler.pt" in names):
        return
    if not is_deepspeeds:  # its own files hold the optimizer, and may hold the schedule
        yield "scheduler.pt"
    if not (has_optimizer or is_deepspeeds):
        yield "optimizer.pt"
    if "optimizer.bin" in names:
        yield "pytorch_model_fsdp.bin"
    if "optimizer_0/.metadata" in names:
        yield "pytorch_model_fsdp_0/.metadata"
    if bookmark_ranks:  # each rank writes both files, to the disk of its own host
        yield from (f"{FILE_PREFIX}_{each}.json" for each in random_ranks)
        yield from (f"rng_state_{each}.pth" for each in bookmark_ranks - random_ranks)
    elif not random_ranks:
        yield "rng_state.pth"
    elif rank is not None and "rng_state.pth" not in names and rank <= max(random_ranks | {1}):
        is_on_another_host = rank > 0 and os.environ.get("LOCAL_RANK") == "0"  # the folder may be a copy of rank 0's
        if not is_on_another_host:
            yield f"rng_state_{rank}.pth"


def _ranks_in(names: set[str], prefix: str) -> set[int]:
    matches = (re.fullmatch(rf"{prefix}(?:_(\d+))?\.\w+", name) for name in names)
    return {int(match[1] or 0) for match in matches if match}


def _needed_by_deepspeed(checkpoint: Path, names: set[str]) -> Iterator[str]:
    """Under ZeRO, each rank writes its part of the optimizer, and in stage 3 also of the model."""
    own = [name for name in names if name.startswith("global_step")]
    if not own:
        return
    folder, ranks = own[0].partition("/")[0], _ranks_in(names, "rng_state")
    yield "latest"
    if not any(name.endswith("model_states.pt") for name in own):
        yield f"{folder}/*model_states.pt"
    for kind in ("model_states.pt", "optim_states.pt"):
        if 0 < sum("zero_pp_rank" in name and name.endswith(kind) for name in own) < len(ranks):
            yield f"{folder}/zero_pp_rank_*{kind}"


def _damaged_fsdp_parts(checkpoint: Path, sizes: dict[str, int]) -> Iterator[str]:
    """Such a folder's metadata says where in which file each tensor lies."""
    for folder in {Path(name).parent for name in sizes if name.endswith((".distcp", "/.metadata"))}:
        from torch.distributed.checkpoint import FileSystemReader

        try:
            places = FileSystemReader(checkpoint / folder).read_metadata().storage_data.values()
        except Exception:  # a pickle that is cut short fails in many ways
            yield (folder / ".metadata").as_posix()
            continue
        for place in places:
            name = (folder / place.relative_path).as_posix()
            if sizes.get(name, 0) < place.offset + place.length:
                yield name


def _held_by_twin(checkpoint: Path) -> Iterator[str]:
    """An earlier checkpoint that was written with the very same arguments shows files that nothing else implies."""
    step = checkpoint.name.removeprefix("checkpoint-")
    steps = [path.name.removeprefix("checkpoint-") for path in checkpoint.parent.glob("checkpoint-*")]
    earlier = [each for each in steps if each.isdigit() and step.isdigit() and int(each) < int(step)]
    if not earlier:
        return
    twin = checkpoint.with_name(f"checkpoint-{max(earlier, key=int)}")
    with suppress(OSError):
        if filecmp.cmp(twin / ARGUMENTS_FILE, checkpoint / ARGUMENTS_FILE, shallow=False):
            for name in _sizes(twin):
                # What a user has exported into the twin later is no part of a checkpoint.
                if _TRAINING_STATE.fullmatch(name) or name.startswith(("hf_ddp_ext", "global_step")):
                    yield re.sub(r"^global_step\d+", f"global_step{step}", name)
