"""Putting a trial's values into the training arguments, and taking them out again."""

import copy
import dataclasses
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hf_ddp_ext.bridge import trainer as inside

_DERIVED = "ddp_derived_settings"
_PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"  # where transformers 4 keeps fp16 and bf16
_RENAMED = {
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
}


def nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1, cutoff=0.3)
    return f" Did you mean {close[0]!r}?" if close else ""


@contextmanager
def noting_derived(args: Any) -> Iterator[None]:
    """Surround __post_init__, to learn which settings the user left for it to work out from others."""
    unset = [name for name, value in vars(args).items() if value is None]
    yield
    filled = {name: getattr(args, name) for name in unset}
    setattr(args, _DERIVED, {name: value for name, value in filled.items() if type(value) in (bool, int, float)})


def argument_names(args: Any) -> list[str]:
    return [name for name in vars(args) if not name.startswith("_")]


@contextmanager
def applied(trainer: Any, drawn: Mapping[str, Any]) -> Iterator[None]:
    """The arguments as if they had been built with these values. Afterwards they are exactly as before."""
    args = trainer.args
    before, precision = dict(vars(args)), os.environ.get(_PRECISION_VARIABLE)
    chosen = {name: value for name, value in drawn.items() if name in argument_names(args)}
    chosen |= {new: chosen[old] for old, new in _RENAMED.items() if old in chosen and new in before}
    try:
        vars(args).update({name: copy.copy(value) for name, value in before.items() if type(value) in (list, dict)})
        _rebuild(args, chosen)
        inside.follow_arguments(trainer, set(chosen))
        yield
    finally:
        vars(args).clear()
        vars(args).update(before)
        if precision is None:
            os.environ.pop(_PRECISION_VARIABLE, None)
        else:
            os.environ[_PRECISION_VARIABLE] = precision
        inside.follow_arguments(trainer, set(chosen))


def _rebuild(args: Any, chosen: dict[str, Any]) -> None:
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
