"""Writing a checkpoint so that it is whole or absent."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.checkpoint import checkpoint_files, weights
from hf_ddp_ext.trainer.checkpoint.checkpoints import STAGING, STATE_FILE, step_of
from hf_ddp_ext.trainer.checkpoint.resume_state import ResumeState
from hf_ddp_ext.trainer.compat import contract
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy

_OWNER_FILE = ".owner"


class CheckpointWriter:
    """Lets Trainer write one checkpoint into a hidden folder, which gets its real name once all ranks are done."""

    def __init__(self, strategy: Strategy, trial: object) -> None:
        contract.require(contract.Feature.CHECKPOINTS)
        self._strategy = strategy
        self._trainer = strategy.trainer
        self._group = strategy.group
        self._run_dir = internals.run_dir(self._trainer, trial)
        self.final = Path(self._run_dir, f"checkpoint-{self._trainer.state.global_step}")
        self._hidden = self.final.with_name(STAGING)
        self._staging = self._hidden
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
            patcher.expect(self._trainer, "save_model", self.write_and_wait)
            patcher.expect(self._trainer, "_save_rng_state", self.write_and_wait)
            patcher.expect(self._trainer, "_save_optimizer_and_scheduler", self.write)
            patcher.apply(self._trainer, "_save_scaler", self.write)
            patcher.expect(self._trainer, "state.save_to_json", self.commit)
            if not self._strategy.is_sharded:
                patcher.apply(self._trainer, "_save", self.write_weights)
            write()
        self._check_hooks(patcher.awaited)
        self._note_best()
        self._group.barrier("the end of a checkpoint")
        _move_files(self._staging, self.final)  # what ranks wrote on hosts that keep no checkpoint
        if self._staging != self._hidden:
            self._group.barrier("the end of a checkpoint")
            if self._owns_folder:
                _move_beside(self._hidden)

    def _check_hooks(self, awaited: set[str]) -> None:
        """Raise if Trainer has written a part of the checkpoint by another way than ours."""
        args = self._trainer.args
        if args.save_only_model:
            awaited -= {"_save_optimizer_and_scheduler", "_save_rng_state"}
        if not args.should_save:
            awaited -= {"state.save_to_json"}
        if contract.is_stock(self._trainer, "_save_checkpoint"):
            contract.require_called(contract.Feature.CHECKPOINTS, awaited)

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

    def commit(self, original: Callable[..., None], json_path: str, *args: object, **kwargs: object) -> None:
        self._note_best()
        if Path(json_path).parent != self.final:
            original(json_path, *args, **kwargs)
        elif self._owns_folder or self._claim():
            checkpoint_files.write_list(self._staging)
            with Patcher() as patcher:  # a pause or a SIGTERM must not fail on a metric that is an array
                history = json.dumps(self._trainer.state.log_history, default=as_json)
                patcher.set(self._trainer.state, "log_history", json.loads(history))
                original(str(self._staging / STATE_FILE), *args, **kwargs)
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
    replaced = final.with_name(f"{STAGING}-replaced")
    began = (staging / _OWNER_FILE).stat().st_mtime_ns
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
