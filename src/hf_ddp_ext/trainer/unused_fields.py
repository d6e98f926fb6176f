"""Finding searched arguments that nothing reads during a trial, and that therefore change nothing."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from transformers import Seq2SeqTrainingArguments, Trainer

from hf_ddp_ext.log import say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.active_trial import ActiveTrial, SearchRefused

# Code that reads every field on another's behalf, and code that does so only to log or save them.
_COPYING = ("dataclasses", "copy", "copyreg", "hf_ddp_ext.arguments")
_COPYING_FUNCTIONS = ("to_dict", "to_json_string", "to_sanitized_dict", "__repr__", "__str__")
_LOGGING = ("transformers.", "accelerate.", "torch.", "hf_ddp_ext.", "logging", "pickle")
# Trainer reads these only to build an optimizer, which the user may do in its place.
_FOR_THE_OPTIMIZER = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


class FieldWatch:
    """Watches a search's trials until each searched field has been seen to be read."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._original = trainer, dict(vars(trainer.args))
        self._settled: set[str] = set()

    def start(self, drawn: Mapping[str, object], before: Mapping[str, object], patcher: Patcher) -> None:
        """Note who reads the drawn fields until `patcher` closes. `before` holds the arguments without them."""
        args = self._trainer.args
        self._drawn = {name: value for name, value in drawn.items() if name in vars(args) and name not in self._settled}
        self._read: set[str] = set()
        self._read_in_bulk = False
        # __post_init__ may have passed a value on to another field.
        self._has_derived = any(
            name not in drawn and isinstance(value, int | float | str) and value != before.get(name)
            for name, value in vars(args).items()
        )
        if not self._drawn:
            return
        cls: Any = type(args)
        original = cls.__getattribute__

        def noting(owner: object, name: str) -> object:
            if owner is args and (name == "__dict__" or (name in self._drawn and name not in self._read)):
                self._note(name, inspect.currentframe().f_back)  # type: ignore[union-attr]
            return original(owner, name)

        patcher.callback(_restore, cls, vars(cls).get("__getattribute__"))
        cls.__getattribute__ = noting

    def _note(self, name: str, frame: FrameType | None) -> None:
        is_direct = name != "__dict__"
        while frame and (_module(frame) in _COPYING or frame.f_code.co_name in _COPYING_FUNCTIONS or _is_inner(frame)):
            is_direct &= _is_inner(frame)
            frame = frame.f_back
        if is_direct and frame and not _module(frame).startswith("hf_ddp_ext.trainer.settings"):
            self._read.add(name)
        elif frame and not _module(frame).startswith(_LOGGING):
            self._read_in_bulk = True

    def conclude(self, active: ActiveTrial, read_by_model_init: set[str]) -> None:
        """Collective, after a trial that ran to its end. Refuse where it is certain, and warn where it is not."""
        names, trainer = list(self._drawn), self._trainer
        if not names:
            return
        flags = [name in self._read or name in read_by_model_init or self._was_applied(name) for name in names]
        in_bulk, *used = active.job.group.any("the end of a trial", [self._read_in_bulk, *flags])
        self._settled.update(name for name, is_used in zip(names, used, strict=True) if is_used)
        stock = {each.name for each in dataclasses.fields(Seq2SeqTrainingArguments)}
        unused = [name for name in names if name not in self._settled and name not in stock]
        passed_over = [name for name in names if name not in self._settled and name in _FOR_THE_OPTIMIZER]
        if passed_over and active.is_leader and not trainer.is_deepspeed_enabled:
            say_once(
                f"hp_space draws {', '.join(map(repr, passed_over))}, but the optimizer was built without reading "
                "that, so it changes nothing. Leave out optimizer_cls_and_kwargs, or use the arguments in your "
                "create_optimizer."
            )
        if not unused:
            return
        # Another value may switch the reading on, and a loader's workers read where we cannot see.
        switches = [name for name, value in active.trial.params.items() if not isinstance(value, float)]
        may_be_read = in_bulk or self._has_derived or trainer.args.dataloader_num_workers or set(switches) - set(unused)
        certain = [name for name in unused if not may_be_read or (not in_bulk and self._is_read_when_built(name))]
        advice = "Build the trainer inside an objective, and search with hf_ddp_ext.optimize."
        if certain:
            raise SearchRefused(
                f"hp_space draws {', '.join(map(repr, certain))}, but nothing reads that from the arguments during a "
                f"trial, so every trial would train the same thing. {type(trainer).__name__} has probably used it when "
                f"it was built. {advice}"
            )
        self._settled.update(unused)
        if active.is_leader:
            say_once(
                f"hp_space draws {', '.join(map(repr, unused))}, which nothing was seen to read from the arguments "
                f"during trial {active.trial.number}. If it is used only when the trainer is built, it changes "
                f"nothing. In that case: {advice}"
            )

    def _was_applied(self, name: str) -> bool:
        """Tell whether the user's own code has put the value where the constructor had put the original one."""
        trainer, value = self._trainer, self._drawn[name]
        holders = (trainer, trainer.model, getattr(trainer.model, "config", None), trainer.data_collator)
        is_new = value != self._original.get(name)
        return is_new and any(getattr(holder, name, self) is value for holder in holders)

    def _is_read_when_built(self, name: str) -> bool:
        """Tell whether one of the trainer's constructors names the field."""
        constructors = [
            inspect.unwrap(vars(cls)["__init__"]) for cls in type(self._trainer).__mro__[:-1] if "__init__" in vars(cls)
        ]
        return any(name in code.co_names for each in constructors for code in _codes(getattr(each, "__code__", None)))


def _restore(cls: type, method: object) -> None:
    if method is None:
        delattr(cls, "__getattribute__")
    else:
        cls.__getattribute__ = method  # type: ignore[assignment, method-assign]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_inner(frame: FrameType) -> bool:
    """Tell whether this is a comprehension, which before Python 3.12 has a frame of its own."""
    return frame.f_code.co_name in ("<dictcomp>", "<listcomp>", "<genexpr>")


def _codes(code: CodeType | None) -> Iterator[CodeType]:
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _codes(constant)
