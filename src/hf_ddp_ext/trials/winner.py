"""The best trial's model: keeping its weights during a search, and giving it to the trainer afterwards."""

import json
import os
import shutil
import socket
import textwrap
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from optuna.trial import FrozenTrial
from torch import nn
from transformers import Trainer, set_seed

from hf_ddp_ext.errors import RankFailure
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.study import digests, folders
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.checkpoint import checkpoints, weights, writer
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trials import cleanup, trial_arguments
from hf_ddp_ext.trials.checks import fingerprint
from hf_ddp_ext.trials.trial_arguments import TrialValues

FORMAT_VERSION = 1
_FILE = "hf_ddp_ext_model.pt"
_LONGEST_COMPLAINT = 300
_PROGRESS = (
    *("global_step", "max_steps", "epoch", "log_history", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


def keep(strategy: Strategy, folder: Path, tensors: Mapping[str, object]) -> None:
    """Write the strategy's `whole_weights` and the trainer's progress into one file, which is whole or absent."""
    if strategy.group.rank:
        return
    tensors = {name: each.detach() if isinstance(each, torch.Tensor) else each for name, each in tensors.items()}
    state = strategy.trainer.state
    progress = json.dumps({name: getattr(state, name) for name in _PROGRESS}, default=writer.as_json)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / "partial").open("wb") as file:
            torch.save({"version": FORMAT_VERSION, "tensors": tensors, "progress": progress}, file)
    except (OSError, RuntimeError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        # torch reports a failed write as an unexpected position in its file.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    (folder / "partial").replace(folder / _FILE)


def restore(strategy: Strategy, folder: Path) -> bool:
    """Collective: give the trainer's own model what `keep` wrote. Return False, and change nothing, if that fails."""
    trainer = strategy.trainer
    group = strategy.group
    saved = _read(folder / _FILE)
    internals.align_special_tokens(trainer)
    holders = group.all_gather_object(
        "the best trial's weights", saved is not None and _fit(trainer.model, saved["tensors"])
    )
    if not (any(holders) and strategy.can_hold_best):
        return False
    source = holders.index(True)
    strategy.load_whole_weights(saved["tensors"] if saved and group.rank == source else {}, source)
    progress = group.broadcast_object("the best trial's weights", saved["progress"] if saved else "", source)
    vars(trainer.state).update(json.loads(progress))
    return True


class MissingModel(nn.Module):
    """Stands where the best model would, so that nobody takes an untrained one for it."""

    def __init__(self, why: str) -> None:
        super().__init__()
        self.why = why

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"{self.why} Train that model again with trainer.train(trial=best), where best is what the search returned."
        )

    forward = refuse
    state_dict = refuse
    named_parameters = refuse

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if name.startswith("_") else self.refuse()


def load(trainer: Trainer, job: Job, trial: FrozenTrial, apply: Callable[[Patcher], TrialValues]) -> list[str]:
    """Collective: give the trainer a finished trial's model, and return the names of that trial's values.

    `apply` gives the trainer those values until its patcher closes.
    """
    job.position.mark("loading the best model")
    cleanup.free_model(trainer, job.group)
    record = TrialRecord.of(trial)
    with Patcher() as patcher:
        values = apply(patcher)
        why = _load(strategies.choose(trainer, job.group), record)
    # A layer may hold the number of its rank, so one rank that builds the same is enough.
    if not (why or job.group.any("the best trial's weights", [_is_as_trained(trainer, record, values.built)])[0]):
        why = "were trained in a model with other layers or settings than model_init now builds from the same values"
    if why:
        cleanup.free_model(trainer, job.group)
        missing = MissingModel(f"The weights of the best trial, {trial.number}, {why}.")
        trainer.model = missing
        trainer.model_wrapped = missing
        trainer.callback_handler.model = missing
        if job.rank == 0:
            logger.warning(f"{missing.why} The trainer has no model until you call train(trial=best).")
    HeldWinner(trainer, values.drawn)
    return list(values.drawn)


def _load(strategy: Strategy, record: TrialRecord) -> str | None:
    """Load the weights into a new model. Return why that could not be done, which is the same on all ranks."""
    trainer = strategy.trainer
    group = strategy.group
    if not strategy.can_hold_best:
        return f"cannot be loaded under {strategy.name}"
    path, saved, claim = _find(trainer.args.output_dir, record, group.rank)
    claims = group.all_gather_object("the best trial's weights", claim)
    source = claims.index(max(claims))
    if not any(claims):
        return f"are missing or damaged on every rank's disk ({path})"
    is_own_file = group.broadcast_object("the best trial's weights", saved is not None, source)
    if not is_own_file and (why := strategy.why_cannot_load(str(path), claims)):
        return f"are in {path}, which {why}"
    set_seed(trainer.args.seed)
    model = strategy.build(lambda: trainer.call_model_init(None))
    internals.align_special_tokens(trainer)
    if is_own_file:
        tensors = saved["tensors"] if saved and group.rank == source else {}
        if group.any("the best trial's weights", [not _fit(model, tensors)])[0]:
            return "do not fit the model that model_init now builds"
        strategy.load_whole_weights(tensors, source)
    elif problem := _load_checkpoint(strategy, path, source):
        return f"in {path} cannot be loaded into the model that model_init now builds ({problem})"
    progress = None
    if group.rank == source:
        progress = json.loads(saved["progress"] if saved else (path / "trainer_state.json").read_text(encoding="utf-8"))
    progress = group.broadcast_object("the best trial's weights", progress, source) or {}
    vars(trainer.state).update({name: progress[name] for name in _PROGRESS if name in progress})
    if not is_own_file:
        trainer.state.best_model_checkpoint = str(path)
    return None


def _load_checkpoint(strategy: Strategy, path: Path, source: int) -> str | None:
    """Collective: return torch's complaint on any rank, as about another shape, or None if the weights are loaded."""
    own = None
    try:
        strategy.read_checkpoint(str(path), source)
    except RankFailure:
        raise
    except RuntimeError as error:
        own = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_COMPLAINT)
    if problems := [each for each in strategy.group.all_gather_object("the best trial's weights", own) if each]:
        return problems[0]
    strategy.share_loaded(source)
    return None


def _find(output_dir: str, record: TrialRecord, rank: int) -> tuple[Path, dict[str, Any] | None, int]:
    """Return where a trial's weights are, our own file if it is that, and how sure this rank is to have them."""
    name, host, written_by = record.best or (None, None, None)
    roots = [Path(root) for root in (output_dir, record.keeps_model_in) if root]
    # A study of format 2 or earlier may have kept no weights but those of the user's own checkpoints.
    paths = [root / name for root in roots] if name else _last_checkpoints(roots[0], record)
    for path in paths:
        if folders.is_foreign(path.parent, record.token):
            continue
        saved = _read(path / _FILE) if path.name == folders.BEST_MODEL else None
        if saved or checkpoints.has_weights(path):
            # Another host may have a folder of the same name from an earlier search.
            if host != socket.gethostname():
                return path, saved, 1
            return path, saved, 3 if written_by == rank else 2
    return next(iter(paths), roots[0]), None, 0


def _last_checkpoints(root: Path, record: TrialRecord) -> list[Path]:
    found = []
    for path in (path for name in record.folders for path in (root / name).glob("checkpoint-*")):
        with suppress(OSError, ValueError, KeyError):
            state = json.loads((path / "trainer_state.json").read_text(encoding="utf-8"))
            if state["global_step"] >= state["max_steps"]:
                found.append(path)
    return found


def _is_as_trained(trainer: Trainer, record: TrialRecord, built: digests.Digests) -> bool:
    """Tell whether the model is the trial's. A frozen weight that was drawn anew may come back with a checkpoint."""
    return not digests.differ(record.built, built) or record.built == fingerprint.of_built_model(trainer.model)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name == "posix")
    except Exception:  # torch has many errors for a file that is missing or cut
        return None
    if saved["version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer hf_ddp_ext. Upgrade to load it.")
    return saved


def _fit(model: nn.Module, tensors: Mapping[str, object]) -> bool:
    own = weights.state_by_name(model)
    for name, saved in tensors.items():
        if name not in own:
            return False
        has_shape = isinstance(saved, torch.Tensor) and not nn.parameter.is_lazy(own[name])
        if has_shape and saved.shape != getattr(own[name], "ds_shape", own[name].shape):  # type: ignore[attr-defined]
            return False
    return True


class HeldWinner:
    """Lets each use of the model see the values that it was trained with, unless the user has set one since."""

    def __init__(self, trainer: Trainer, values: Mapping[str, object]) -> None:
        self._trainer = trainer
        self._values = values
        self._own = {name: getattr(trainer.args, name) for name in values if hasattr(trainer.args, name)}
        self._model = weakref.ref(trainer.model)
        self._is_inside = False
        # These stand outside a subclass's methods, since Seq2SeqTrainer reads its settings before it calls Trainer's.
        patcher = Patcher()
        TrainerSession.of(trainer).winner = patcher
        patcher.apply(trainer, "evaluate", self.use)
        patcher.apply(trainer, "predict", self.use)
        patcher.apply(trainer, "save_model", self.use)
        patcher.apply(trainer, "push_to_hub", self.use)
        patcher.apply(trainer, "create_model_card", self.use)

    def use(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        trainer = self._trainer
        if isinstance(trainer.model, MissingModel):
            trainer.model.refuse()
        if self._is_inside or trainer.model is not self._model():
            return original(*args, **kwargs)
        now = {name: getattr(trainer.args, name) for name in self._own}
        values = {name: self._values[name] if value is self._own[name] else value for name, value in now.items()}
        with Patcher() as patcher, trial_arguments.applied(trainer, values):
            patcher.set(self, "_is_inside", True)
            return original(*args, **kwargs)


def is_held(trainer: Trainer) -> bool:
    return TrainerSession.of(trainer).winner is not None


def release(trainer: Trainer, job: Job) -> None:
    """Collective, before a training or another search: make the trainer one that holds no winner."""
    if isinstance(trainer.model, MissingModel):
        if trainer.model_init is None:
            trainer.model.refuse()
        trainer.model = None
    session = TrainerSession.of(trainer)
    if session.winner:
        session.winner.close()
        session.winner = None
    if trainer.model_init is not None:
        build_untrained(trainer, job)


def build_untrained(trainer: Trainer, job: Job) -> None:
    """Collective: give the trainer the model that its constructor would have built."""
    cleanup.free_model(trainer, job.group)
    set_seed(trainer.args.seed)
    strategy = strategies.choose(trainer, job.group)
    strategy.build(lambda: trial_arguments.with_generation_config(trainer, trainer.call_model_init(None)))
