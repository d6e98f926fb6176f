"""Putting a trial's values into the training arguments, and taking them out again."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn
from transformers import Trainer, TrainingArguments

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.replay_trial import ReplayTrial
from hf_ddp_ext.search.shared_trial import SharedTrial
from hf_ddp_ext.trainer import patches
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy

_DERIVED = "ddp_derived_settings"
_PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"  # where transformers 4 keeps fp16 and bf16
_RENAMED = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}


@contextmanager
def noting_derived(args: TrainingArguments) -> Iterator[None]:
    """Surround __post_init__, to learn which settings the user left for it to work out from others."""
    unset = [name for name, value in vars(args).items() if value is None]
    yield
    filled = {name: getattr(args, name) for name in unset}
    setattr(args, _DERIVED, {name: value for name, value in filled.items() if type(value) in (bool, int, float)})


def argument_names(args: TrainingArguments) -> list[str]:
    return [name for name in vars(args) if not name.startswith("_")]


class TrialValues:
    """Puts a trial's values into a trainer's arguments and its `model_init`, until `patcher` closes."""

    def __init__(
        self, strategy: Strategy, trial: SharedTrial | ReplayTrial, drawn: Mapping[str, object], patcher: Patcher
    ):
        self._trainer, self._trial = strategy.trainer, trial
        self.read_by_model_init: set[str] = set()
        self._is_built = False
        self._waiting: list[Callable[[], None]] = []
        patcher.enter_context(_applied(self._trainer, drawn))
        patches.apply(patches.Scope.VALUES, self, strategy, patcher)

    def build_model(self, original: Callable[[object], nn.Module], trial: object = None) -> nn.Module:
        self._trial.names_read.clear()
        model = original(self._trial)
        self.read_by_model_init, self._is_built = set(self._trial.names_read), True
        while self._waiting:
            self._waiting.pop()()
        return with_generation_config(self._trainer, model)

    def when_built(self, action: Callable[[], None]) -> None:
        """Trainer builds the model before it sets up a trial in some versions, and afterwards in others."""
        if self._is_built:
            action()
        else:
            self._waiting.append(action)


def with_generation_config(trainer: Trainer, model: nn.Module) -> nn.Module:
    """Seq2SeqTrainer gives `args.generation_config` only to the model that it is built with."""
    config = getattr(trainer.args, "generation_config", None)
    if config is not None and hasattr(trainer, "load_generation_config"):
        model.generation_config = trainer.load_generation_config(config)
    return model


@contextmanager
def _applied(trainer: Trainer, drawn: Mapping[str, object]) -> Iterator[None]:
    """Make the arguments as if they had been built with these values. Afterwards they are exactly as before."""
    args = trainer.args
    before, precision = dict(vars(args)), os.environ.get(_PRECISION_VARIABLE)
    chosen = {name: value for name, value in drawn.items() if name in argument_names(args)}
    chosen |= {new: chosen[old] for old, new in _RENAMED.items() if old in chosen and new in before}
    try:
        vars(args).update({name: copy.copy(value) for name, value in before.items() if type(value) in (list, dict)})
        _rebuild(args, chosen)
        internals.follow_arguments(trainer, set(chosen))
        yield
    finally:
        vars(args).clear()
        vars(args).update(before)
        if precision is None:
            os.environ.pop(_PRECISION_VARIABLE, None)
        else:
            os.environ[_PRECISION_VARIABLE] = precision
        internals.follow_arguments(trainer, set(chosen))


def _rebuild(args: TrainingArguments, chosen: dict[str, object]) -> None:
    fields = {each.name: each for each in dataclasses.fields(args)}
    for name, value in getattr(args, _DERIVED, {}).items():
        if getattr(args, name) == value:
            setattr(args, name, None)
    for name, value in chosen.items():
        wants_int = name in fields and fields[name].type in (int, "int")
        setattr(args, name, int(value) if wants_int and isinstance(value, float) and value.is_integer() else value)
    if chosen.keys() & {"fp16", "bf16"}:
        os.environ.pop(_PRECISION_VARIABLE, None)
    # These have been turned into plug-ins, which must not happen twice.
    sharding = {name: value for name, value in vars(args).items() if "fsdp" in name or "deepspeed" in name}
    vars(args).update({name: fields[name].default for name in ("fsdp", "fsdp_config", "deepspeed") if name in fields})
    args.__post_init__()
    vars(args).update(sharding)
