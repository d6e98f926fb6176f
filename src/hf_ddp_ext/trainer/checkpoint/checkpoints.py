"""Finding the last checkpoint that is whole."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.log import logger, name_ranks
from hf_ddp_ext.trainer.checkpoint import checkpoint_files

STATE_FILE = "trainer_state.json"
STAGING = ".partial-checkpoint"
_FILES_OF_THE_SAVING_RANK = (STATE_FILE, checkpoint_files.LIST_FILE, checkpoint_files.ARGUMENTS_FILE, "scheduler.pt")
_CHOICE = "the choice of a checkpoint"


def step_of(checkpoint: str | Path) -> int | None:
    """Return None unless the checkpoint was written to its end. Trainer writes this file last."""
    try:
        return int(json.loads(Path(checkpoint, STATE_FILE).read_text(encoding="utf-8"))["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def stamp(checkpoint: Path) -> str:
    """Return a text that tells a checkpoint from a later one of the same name."""
    with suppress(OSError):
        return f"{checkpoint.name}@{(checkpoint / STATE_FILE).stat().st_mtime_ns}"
    return checkpoint.name


def is_whole(checkpoint: str | Path) -> bool:
    """Tell whether this host's disk has all that was saved, which may be the model alone. Not collective."""
    return step_of(checkpoint) is not None and not checkpoint_files.damaged(Path(checkpoint))


def has_weights(checkpoint: str | Path) -> bool:
    """Tell whether the model can be loaded, even if the optimizer's files, say, have been deleted. Not collective."""
    damaged = checkpoint_files.damaged(Path(checkpoint))
    return step_of(checkpoint) is not None and not any(map(checkpoint_files.is_for_weights, damaged))


def latest(group: Group, folders: Sequence[str], usable: Callable[[Path], bool] = bool) -> str | None:
    """Collective: return the last checkpoint from which all ranks can go on as an unbroken run would have."""
    found = {place: path for place, path in _find(group, folders).items() if usable(path)}
    places = group.all_gather_object(_CHOICE, sorted(found))
    common = [found[place] for place in sorted(set(found).intersection(*places))]
    return _last_sound(group, common, is_needed=lambda best: True)


def choose(group: Group, output_dir: str, loads_best: bool = False, in_trial: bool = False) -> str | None:
    """Collective: do what `resume_from_checkpoint=True` asks for. Return None if training must begin again."""
    found = _find(group, [output_dir])
    places = group.all_gather_object(_CHOICE, sorted(found))
    if common := [found[place] for place in sorted(set(found).intersection(*places))]:
        # People copy only the last checkpoint to another machine, so the best one's folder may be absent.
        checkpoint = _last_sound(group, common, is_needed=lambda best: loads_best and best.is_dir())
        if checkpoint is None and not in_trial and group.any(_CHOICE, [any(map(has_weights, common))])[0]:
            raise ValueError(
                f"Every checkpoint in {output_dir} has lost a file that resuming needs, and training again would "
                "overwrite the weights that are left. To go on with what a checkpoint still has, give its path as "
                "resume_from_checkpoint. To begin again, leave resume_from_checkpoint out."
            )
        return checkpoint
    if holders := [rank for rank, held in enumerate(places) if held]:
        raise ValueError(
            f"No checkpoint in {output_dir} is visible to all ranks; only {name_ranks(holders)} can see any. Copy it "
            "to every host, and use a shared disk or save_on_each_node=True."
        )
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")


def _find(group: Group, folders: Sequence[str]) -> dict[tuple[int, int], Path]:
    """Collective: return this host's checkpoints, damaged ones too, by their step and the index of their folder."""
    for hidden in (Path(folder, STAGING) for folder in folders):
        with suppress(OSError):
            for staging in (hidden, *hidden.glob("checkpoint-*")):
                if (step := step_of(staging)) is not None:  # the job was killed between finishing it and renaming it
                    staging.rename(hidden.with_name(f"checkpoint-{step}"))
    group.barrier(_CHOICE)
    found = {}
    for index, folder in enumerate(folders):
        for path in Path(folder).glob("checkpoint-*"):
            if (match := re.fullmatch(r"checkpoint-(\d+)", path.name)) and _is_checkpoint(path):
                found[int(match[1]), index] = path
    return found


def _is_checkpoint(folder: Path) -> bool:
    """A host that keeps no checkpoints has such a folder too, with only the files of its own ranks."""
    return any((folder / name).exists() for name in _FILES_OF_THE_SAVING_RANK)


def _last_sound(group: Group, candidates: list[Path], is_needed: Callable[[Path], bool]) -> str | None:
    """Collective. All ranks give the same checkpoints, in the order of their steps.

    `is_needed` tells whether a checkpoint is of no use without the best checkpoint that it names.
    """
    for checkpoint in reversed(candidates):
        faults = group.all_gather_object(_CHOICE, _fault_of(checkpoint, is_needed))
        if not any(faults):
            return str(checkpoint)
        if group.rank == 0:
            logger.warning(f"{checkpoint} is passed over, because {next(filter(None, faults))}.")
    return None


def _fault_of(checkpoint: Path, is_needed: Callable[[Path], bool]) -> str | None:
    damaged = [STATE_FILE] if step_of(checkpoint) is None else checkpoint_files.damaged(checkpoint)
    if damaged:
        return f"{', '.join(damaged[:5])} is missing or cut short"
    recorded = json.loads((checkpoint / STATE_FILE).read_text(encoding="utf-8")).get("best_model_checkpoint")
    if not recorded:
        return None
    beside = checkpoint.with_name(Path(recorded).name)  # Trainer prefers it, since output_dir may have moved
    best = beside if beside.is_dir() else Path(recorded)
    if is_needed(best) and not has_weights(best):
        return f"the weights of its best checkpoint, {best}, are missing or cut short"
    return None
