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
from hf_ddp_ext.log import name_ranks
from hf_ddp_ext.monitor.report import RankFailure, is_disk_full
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models, patches, weights
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.resume_state import ResumeState
from hf_ddp_ext.trainer.strategies import Strategy

_STATE_FILE = "trainer_state.json"
_STAGING = ".partial-checkpoint"
_OWNER_FILE = ".owner"


def step_of(checkpoint: str | Path) -> int | None:
    """Return None unless the checkpoint is whole. Trainer writes this file last."""
    try:
        return int(json.loads(Path(checkpoint, _STATE_FILE).read_text(encoding="utf-8"))["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def stamp(checkpoint: Path) -> str:
    """Return a text that tells a checkpoint from a later one of the same name."""
    with suppress(OSError):
        return f"{checkpoint.name}@{(checkpoint / _STATE_FILE).stat().st_mtime_ns}"
    return checkpoint.name


def latest(group: Group, folders: Sequence[str], usable: Callable[[Path], bool] = bool) -> tuple[str | None, list[int]]:
    """Collective: return the last whole checkpoint that all ranks have, and the ranks that have any."""
    for hidden in (Path(folder, _STAGING) for folder in folders):
        with suppress(OSError):
            for staging in (hidden, *hidden.glob("checkpoint-*")):
                if (step := step_of(staging)) is not None:  # the job was killed between finishing it and renaming it
                    staging.rename(hidden.with_name(f"checkpoint-{step}"))
    group.barrier("the choice of a checkpoint")
    paths = [path for folder in folders if Path(folder).is_dir() for path in Path(folder).iterdir()]
    named = [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name) and usable(path)]
    whole = {step: str(path) for path in named if (step := step_of(path)) is not None}
    steps = group.all_gather_object("the choice of a checkpoint", sorted(whole))
    common = set(whole).intersection(*steps)
    return whole[max(common)] if common else None, [rank for rank, found in enumerate(steps) if found]


def choose(group: Group, output_dir: str) -> str:
    """Collective: do what `resume_from_checkpoint=True` asks for."""
    checkpoint, holders = latest(group, [output_dir])
    if checkpoint:
        return checkpoint
    if holders:
        raise ValueError(
            f"No checkpoint in {output_dir} is visible to all ranks; only {name_ranks(holders)} can see any. Copy it "
            "to every host, and use a shared disk or save_on_each_node=True."
        )
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")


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
        except Exception as error:
            # torch.save reports a full disk as an unexpected position in its file.
            is_full = is_disk_full(error) or (self._staging.is_dir() and not shutil.disk_usage(self._staging).free)
            if isinstance(error, RankFailure) or not is_full:
                raise
            shutil.rmtree(self._hidden, ignore_errors=True)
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
            with Patcher() as patcher:  # a pause or a SIGTERM must not fail on a metric that is an array
                history = json.dumps(self._trainer.state.log_history, default=_as_json)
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


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _rename(staging: Path, final: Path) -> None:
    replaced, began = final.with_name(f"{_STAGING}-replaced"), (staging / _OWNER_FILE).stat().st_mtime_ns
    shutil.rmtree(replaced, ignore_errors=True)
    if final.exists():
        # Keep what a callback or a subclass has put there for this step, but nothing of an older checkpoint.
        is_checkpoint = step_of(final) is not None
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
