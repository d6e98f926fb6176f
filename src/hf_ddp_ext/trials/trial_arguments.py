"""Putting a trial's values into the training arguments, and taking them out again."""

import copy
import dataclasses
import inspect
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import nn
from transformers import Trainer, TrainingArguments

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.digests import Digests
from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.search.worker.replay_trial import ReplayTrial
from hf_ddp_ext.search.worker.shared_trial import SharedTrial
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.training import merging
from hf_ddp_ext.trials.checks import fingerprint, side_effects

_DERIVED = "ddp_derived_settings"
_PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"  # where transformers 4 keeps fp16 and bf16
_RENAMED = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}
_searched: "weakref.WeakKeyDictionary[Trainer, tuple[dict[str, object], set[str]]]" = weakref.WeakKeyDictionary()
"""For each trainer that has run a search, the arguments that it last followed, and the names that were searched."""


@contextmanager
def noting_derived(args: TrainingArguments) -> Iterator[None]:
    """Surround __post_init__, to learn which settings the user left for it to work out from others."""
    unset = [name for name, value in vars(args).items() if value is None]
    yield
    filled = {name: getattr(args, name) for name in unset}
    setattr(args, _DERIVED, {name: value for name, value in filled.items() if type(value) in (bool, int, float)})


@contextmanager
def keeping_global_batch(args: TrainingArguments) -> Iterator[None]:
    """Surround __post_init__. In a parallel trial, raise the accumulation by the ranks that the trial lacks."""
    active = active_trial.current()
    if active is None or active.stands_in_for == 1:
        yield
        return
    merging.raise_accumulation(args, active.stands_in_for)
    active.cleanup.callback(merging.lower_accumulation, args)  # the arguments may outlive the trial
    yield
    if args.accelerator_config.split_batches:  # the batch size is then already the global one
        merging.lower_accumulation(args)


@contextmanager
def _as_on_all_ranks() -> Iterator[None]:
    """Let __post_init__ see the whole job, as it did when the user built the arguments before the search."""
    active = active_trial.current()
    if active is None or active.stands_in_for == 1:
        yield
        return
    group = active.job.group
    with Patcher() as patcher:
        patcher.callback(compat.tell_accelerate, group.rank, group.size)
        compat.tell_accelerate(group.rank, group.size * active.stands_in_for)
        patcher.set(active, "stands_in_for", 1)
        yield


def argument_names(args: TrainingArguments) -> list[str]:
    return [name for name in vars(args) if not name.startswith("_")]


class TrialValues:
    """Puts a trial's values into a trainer's arguments and its `model_init`, until `patcher` closes."""

    def __init__(
        self, strategy: Strategy, trial: SharedTrial | ReplayTrial, drawn: Mapping[str, object], patcher: Patcher
    ):
        self._trainer = strategy.trainer
        self._trial = trial
        self.drawn = drawn
        trial.names_read.clear()  # what hp_space has read has had no effect yet
        self.names_read = trial.names_read
        self.built: Digests = {}
        """Digests of the model, once `model_init` has built it."""
        self._waiting: list[Callable[[], None]] = []
        patcher.enter_context(applied(self._trainer, drawn))
        patcher.apply(self._trainer, "call_model_init", self.build_model)

    def build_model(
        self, original: Callable[..., nn.Module], trial: object = None, *rest: object, **kw: object
    ) -> nn.Module:
        model = original(self._trial, *rest, **kw)
        self.built = fingerprint.of_built_model(model)
        while self._waiting:
            self._waiting.pop()()
        return with_generation_config(self._trainer, model)

    def when_built(self, action: Callable[[], None]) -> None:
        """Act once the model exists. Some versions of Trainer build it before they set up a trial, others after."""
        if self.built:
            action()
        else:
            self._waiting.append(action)


def with_generation_config(trainer: Trainer, model: nn.Module) -> nn.Module:
    """Give the model `args.generation_config`, which Seq2SeqTrainer gives only to the one that it is built with."""
    config = getattr(trainer.args, "generation_config", None)
    if config is not None and hasattr(trainer, "load_generation_config"):
        model.generation_config = trainer.load_generation_config(config)
    return model


def build_for_generation(
    trainer: Trainer, original: Callable[..., nn.Module], *args: object, **kw: object
) -> nn.Module:
    return with_generation_config(trainer, original(*args, **kw))


def watch_assignments(trainer: Trainer, searched: Collection[str]) -> None:
    """Note the arguments as a search leaves them. Its user is likely to assign the best values to them next."""
    _searched[trainer] = (dict(vars(trainer.args)), set(searched))


def stop_watching(trainer: Trainer) -> None:
    _searched.pop(trainer, None)


def has_searched(trainer: Trainer) -> bool:
    return trainer in _searched


def follow_assignments(trainer: Trainer) -> None:
    """Let the arguments that were assigned since a search take effect for good, as they would in a trial."""
    if trainer not in _searched:
        return
    before, searched = _searched[trainer]
    own = vars(trainer.args)
    assigned = {name: own[name] for name in before.keys() & own.keys() if own[name] is not before[name]}
    chosen = _among_arguments(trainer.args, {name: value for name, value in assigned.items() if name in searched})
    try:
        own.update({name: before[name] for name in chosen})
        assigned |= _changes(trainer.args, chosen)
    finally:
        own.update(assigned)
    internals.follow_arguments(trainer, set(assigned))
    watch_assignments(trainer, searched)


def _among_arguments(args: TrainingArguments, drawn: Mapping[str, object]) -> dict[str, object]:
    """Return the values that are training arguments, also under the names that newer versions have for them."""
    chosen = {name: value for name, value in drawn.items() if name in argument_names(args)}
    return chosen | {new: chosen[old] for old, new in _RENAMED.items() if old in chosen and new in vars(args)}


@contextmanager
def applied(trainer: Trainer, drawn: Mapping[str, object]) -> Iterator[None]:
    """Make the arguments as if they had been built with these values. Afterwards they are exactly as before."""
    args = trainer.args
    before = dict(vars(args))
    precision = os.environ.get(_PRECISION_VARIABLE)
    chosen = _among_arguments(args, drawn)
    try:
        vars(args).update({name: copy.copy(value) for name, value in before.items() if type(value) in (list, dict)})
        vars(args).update(_changes(args, chosen))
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


def _changes(args: TrainingArguments, chosen: Mapping[str, object]) -> dict[str, object]:
    """Return the chosen values as the arguments would store them, and the settings that follow from them.

    `__post_init__` runs only on copies, with and without the values, and what differs between the two has followed.
    That of a subclass may scale or parse a field, which must not happen twice. So it runs only if it derives something
    from a chosen value, and it is believed only for the fields that a second run leaves as they are.
    """
    if not chosen:
        return {}
    stock = inspect.unwrap(TrainingArguments.__post_init__)
    without = _after(stock, args, {})
    given = _after(stock, args, chosen)
    changes = {name: value for name, value in given.items() if name in chosen or _differ(value, without.get(name))}
    if subclass := _post_init_that_reads(args, chosen):
        try:
            without = _after(subclass, args, {})
        except Exception:  # it cannot run twice, so nothing follows from the values, as in stock's search
            return changes
        given = _after(subclass, args, chosen)
        repeatable = [name for name, value in vars(args).items() if not _differ(value, without.get(name))]
        changes = {name: given[name] for name in repeatable if _differ(given[name], without[name])} | changes
    return changes


def _after(
    post_init: Callable[[TrainingArguments], None], args: TrainingArguments, chosen: Mapping[str, object]
) -> dict[str, object]:
    """Return the fields of a copy of the arguments that was given the values, and then went through `post_init`."""
    fields = {each.name: each for each in dataclasses.fields(args)}
    scratch = object.__new__(type(args))
    own = vars(scratch)
    own.update({name: copy.copy(value) if type(value) in (list, dict) else value for name, value in vars(args).items()})
    own.update({name: None for name, value in getattr(args, _DERIVED, {}).items() if own[name] == value})
    for name, value in chosen.items():
        wants_int = name in fields and fields[name].type in (int, "int")
        own[name] = int(value) if wants_int and isinstance(value, float) and value.is_integer() else value
    if chosen.keys() & {"fp16", "bf16"}:
        os.environ.pop(_PRECISION_VARIABLE, None)
    # These have been turned into plug-ins, which must not happen twice.
    sharding = {name: value for name, value in own.items() if "fsdp" in name or "deepspeed" in name}
    own.update({name: fields[name].default for name in ("fsdp", "fsdp_config", "deepspeed") if name in fields})
    with _as_on_all_ranks():
        post_init(scratch)
    return own | sharding | {_DERIVED: getattr(args, _DERIVED, {})}


def _differ(one: object, other: object) -> bool:
    """Tell whether two plain values differ. Other objects are built anew by each run, and cannot be compared."""
    return isinstance(one, str | int | float | list | tuple | dict | None) and one != other


def _post_init_that_reads(
    args: TrainingArguments, names: Collection[str]
) -> Callable[[TrainingArguments], None] | None:
    """Return the arguments' `__post_init__` if that of a subclass reads one of these fields without setting it."""
    classes = [cls for cls in type(args).__mro__ if cls is not TrainingArguments and "__post_init__" in vars(cls)]
    functions = [inspect.unwrap(vars(cls)["__post_init__"]) for cls in classes]
    steps = [step for function in functions for step in side_effects.instructions(function)]
    read = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    stored = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return type(args).__post_init__ if (read - stored).intersection(names) else None
