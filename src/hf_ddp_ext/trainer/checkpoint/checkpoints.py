"""Checkpoints that are whole or absent, and finding the last whole one."""

import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.log import logger, name_ranks
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models, patches
from hf_ddp_ext.trainer.checkpoint import checkpoint_files, weights
from hf_ddp_ext.trainer.checkpoint.resume_state import ResumeState
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy

_STATE_FILE = "trainer_state.json"
_STAGING = ".partial-checkpoint"
_OWNER_FILE = ".owner"
_FILES_OF_THE_SAVING_RANK = (_STATE_FILE, checkpoint_files.LIST_FILE, checkpoint_files.ARGUMENTS_FILE, "scheduler.pt")
_CHOICE = "the choice of a checkpoint"


def step_of(checkpoint: str | Path) -> int | None:
    """Return None unless the checkpoint was written to its end. Trainer writes this file last."""
    try:
        return int(json.loads(Path(checkpoint, _STATE_FILE).read_text(encoding="utf-8"))["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def stamp(checkpoint: Path) -> str:
    """Return a text that tells a checkpoint from a later one of the same name."""
    with suppress(OSError):
        return f"{checkpoint.name}@{(checkpoint / _STATE_FILE).stat().st_mtime_ns}"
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
    for hidden in (Path(folder, _STAGING) for folder in folders):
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
    damaged = [_STATE_FILE] if step_of(checkpoint) is None else checkpoint_files.damaged(checkpoint)
    if damaged:
        return f"{', '.join(damaged[:5])} is missing or cut short"
    recorded = json.loads((checkpoint / _STATE_FILE).read_text(encoding="utf-8")).get("best_model_checkpoint")
    if not recorded:
        return None
    beside = checkpoint.with_name(Path(recorded).name)  # Trainer prefers it, since output_dir may have moved
    best = beside if beside.is_dir() else Path(recorded)
    if is_needed(best) and not has_weights(best):
        return f"the weights of its best checkpoint, {best}, are missing or cut short"
    return None


class CheckpointWriter:
    """Lets Trainer write one checkpoint into a hidden folder, which gets its real name once all ranks are done."""

    def __init__(self, strategy: Strategy, trial: object) -> None:
        self._strategy, self._trainer, self._group = strategy, strategy.trainer, strategy.group
        self._run_dir = internals.run_dir(self._trainer, trial)
        self.final = Path(self._run_dir, f"checkpoint-{self._trainer.state.global_step}")
        self._staging = self._hidden = self.final.with_name(_STAGING)
        if models.overrides(self._trainer, "save_model", "_save"):  # it may read the step from the folder's name
            self._staging = self._hidden / self.final.name
        self._owns_folder = False

    def save(self, write: Callable[[], None], resume_state: ResumeState) -> None:
        """Collective. If any rank fails, the checkpoints that existed are left as they were."""
        if self._trainer.args.should_save:
            shutil.rmtree(self._hidden, ignore_errors=True)  # left by a job that was killed
        self._group.barrier("the start of a checkpoint")  # so that the line above removes nothing new
        with self._naming_a_full_disk(), Patcher() as patcher:
            resume_state.save(self._staging, self._group.rank)
            if self._group.rank == 0:
                self._claim()
            if self._trainer.args.should_save and not self._strategy.is_sharded:
                weights.save_beside_adapters(self._trainer.model, self._staging)
            patches.apply(patches.Scope.CHECKPOINT, self, self._strategy, patcher)
            write()
        self._note_best()
        self._group.barrier("the end of a checkpoint")
        _move_files(self._staging, self.final)  # what ranks wrote on hosts that keep no checkpoint
        if self._staging != self._hidden:
            self._group.barrier("the end of a checkpoint")
            if self._owns_folder:
                _move_beside(self._hidden)

    @contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # the error of a sharded checkpoint is no Exception
            has_no_room = self._staging.is_dir() and not shutil.disk_usage(self._staging).free
            is_full = is_disk_full(error) or (isinstance(error, Exception) and has_no_room)
            # If another rank removed the folder, this one's writing would fail, and that might pass for the cause.
            if is_full and self._trainer.args.should_save:
                shutil.rmtree(self._hidden, ignore_errors=True)
            if isinstance(error, RankFailure) or not is_full:
                raise
            text = "No space left on device for a checkpoint; the earlier ones are kept"
            raise OSError(errno.ENOSPC, text, str(self.final)) from error

    def write(self, original: Callable[..., None], output_dir: str | None = None, *args: object, **kw: object) -> bool:
        is_ours = output_dir is not None and Path(output_dir) == self.final
        original(str(self._staging) if is_ours else output_dir, *args, **kw)
        return is_ours

    def write_and_wait(self, original: Callable[..., None], *args: str, **kwargs: str) -> None:
        """After the model Trainer has a barrier that we could not interrupt. After the last file comes the rename."""
        if self.write(original, *args, **kwargs):
            self._group.barrier("the writing of a checkpoint")

    def write_weights(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        trainer = self._trainer
        is_plain = not (hasattr(trainer.model, "save_pretrained") or models.overrides(trainer, "_save", "save_model"))
        if is_plain and trainer.args.should_save and getattr(trainer.args, "save_safetensors", True):
            kwargs["state_dict"] = weights.storable(trainer.model)
        original(*args, **kwargs)

    def commit(self, original: Callable[[str], None], json_path: str) -> None:
        self._note_best()
        if Path(json_path).parent != self.final:
            original(json_path)
        elif self._owns_folder or self._claim():
            checkpoint_files.write_list(self._staging)
            with Patcher() as patcher:  # a pause or a SIGTERM must not fail on a metric that is an array
                history = json.dumps(self._trainer.state.log_history, default=as_json)
                patcher.set(self._trainer.state, "log_history", json.loads(history))
                original(str(self._staging / _STATE_FILE))
            _rename(self._staging, self.final)

    def _claim(self) -> bool:
        """With save_on_each_node, hosts may or may not share the folder. On each disk, one of them renames it."""
        with suppress(FileExistsError, FileNotFoundError):
            (self._staging / _OWNER_FILE).touch(exist_ok=False)
            self._owns_folder = True
        return self._owns_folder

    def _note_best(self) -> None:
        state = self._trainer.state
        if state.best_global_step == state.global_step and self._trainer.args.save_strategy != "no":
            state.best_model_checkpoint = os.path.join(self._run_dir, self.final.name)


def as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rename(staging: Path, final: Path) -> None:
    replaced, began = final.with_name(f"{_STAGING}-replaced"), (staging / _OWNER_FILE).stat().st_mtime_ns
    shutil.rmtree(replaced, ignore_errors=True)
    if final.exists():
        # Keep what a callback or a subclass has put there for this step, but nothing of an older checkpoint.
        is_checkpoint = step_of(final) is not None or (final / checkpoint_files.LIST_FILE).exists()
        for extra in final.iterdir():
            if not (staging / extra.name).exists() and (not is_checkpoint or extra.stat().st_mtime_ns >= began):
                extra.rename(staging / extra.name)
        final.rename(replaced)
    staging.rename(final)
    (final / _OWNER_FILE).unlink()
    shutil.rmtree(replaced, ignore_errors=True)


def _move_beside(hidden: Path) -> None:
    """Bring out what a subclass has written next to the folder that it was given."""
    for path in list(hidden.iterdir()):
        if path.is_dir():
            shutil.copytree(path, hidden.with_name(path.name), copy_function=os.replace, dirs_exist_ok=True)
        else:
            path.replace(hidden.with_name(path.name))
    shutil.rmtree(hidden, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    with suppress(OSError):  # ranks of one host all do this
        for path in list(source.iterdir()):
            target.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                path.replace(target / path.name)
        source.rmdir()
