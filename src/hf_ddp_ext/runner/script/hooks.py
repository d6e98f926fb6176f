"""Giving all training arguments the mixin's behaviour, and every Trainer the callback.

transformers is patched when the script imports it, and not before, because scripts set variables such as HF_HOME and
CUDA_VISIBLE_DEVICES ahead of their imports. The classes are changed in place, so pickles name transformers' own.
"""

import copy
import dataclasses
import functools
import inspect
import typing
from argparse import ArgumentParser
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.trainer.fields import DDPFields

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback, TrainingArguments

Train = functools.partial[Any]
"""A call of `train()`, whose first argument is the trainer."""


class Listener:
    """Hears of what a script does, once it is in `listeners`. A subclass overrides what it needs."""

    def meet_parser(self, parser: ArgumentParser, parse: Callable[[Mapping[str, Value]], object]) -> None:
        """Hear of a parser that is about to read the command line. `parse` tries other values on it."""

    def meet_arguments(self, args: "TrainingArguments") -> None:
        """Hear of training arguments, before their `__post_init__`."""

    def meet_trainer(self, trainer: "Trainer") -> None:
        """Hear of a trainer that has been built."""

    def surround_train(self, trainer: "Trainer", train: Train) -> Any:
        """Make the call, and return its result. Only the last listener is asked to."""
        return train()

    def meet_logged(self, numbers: dict[str, float]) -> None:
        """Hear of numbers that the script itself logs to Weights & Biases."""


listeners: list[Listener] = []

_IS_OURS = "hf_ddp_ext_was_added"


@functools.cache
def install() -> None:
    when_imported("transformers.training_args", lambda module: _patch_arguments(module.TrainingArguments))
    when_imported("transformers.trainer", lambda module: _patch_trainer(module.Trainer))


def _patch_trainer(base: type["Trainer"]) -> None:
    apply_for_good(base, "__init__", _add_our_callback)
    apply_for_good(base, "add_callback", _add_callback)


def _patch_arguments(base: type["TrainingArguments"]) -> None:
    """Add our fields to the class and its subclasses. One that is defined later inherits them, as a dataclass does."""
    for cls in _with_subclasses(base):
        if not issubclass(cls, DDPFields):
            _add_fields(cls)
        _wrap_post_init(cls)
    base.__annotations__ = inspect.get_annotations(base) | typing.get_type_hints(DDPFields)

    def init_subclass(cls: type["TrainingArguments"], **options: object) -> None:
        super(base, cls).__init_subclass__(**options)
        _wrap_post_init(cls)

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]


def _with_subclasses(base: type["TrainingArguments"]) -> list[type["TrainingArguments"]]:
    return list(dict.fromkeys([base, *(each for cls in base.__subclasses__() for each in _with_subclasses(cls))]))


def _add_fields(cls: type["TrainingArguments"]) -> None:
    if "__dataclass_fields__" not in vars(cls):
        return
    added = {field.name: copy.copy(field) for field in dataclasses.fields(DDPFields)}
    for name, field in added.items():
        field.kw_only = True  # so that no subclass's field changes its position
        setattr(cls, name, field.default)
    cls.__dataclass_fields__.update(added)
    apply_for_good(cls, "__init__", _take_our_fields)


def _take_our_fields(original: Callable[..., None], args: "TrainingArguments", *rest: object, **kw: object) -> None:
    vars(args).update({each.name: kw.pop(each.name) for each in dataclasses.fields(DDPFields) if each.name in kw})
    original(args, *rest, **kw)


def _wrap_post_init(cls: type["TrainingArguments"]) -> None:
    if not hasattr(cls.__post_init__, _IS_OURS):
        apply_for_good(cls, "__post_init__", functools.partial(_post_init, cls))
        setattr(cls.__post_init__, _IS_OURS, True)


def _post_init(
    cls: type["TrainingArguments"], original: Callable[..., None], args: "TrainingArguments", *rest: object
) -> None:
    """Call the listeners, and do the mixin's work. Each class is wrapped, so only the outermost wrapper acts."""
    if type(args).__post_init__ is not cls.__post_init__:
        original(args, *rest)
        return
    for listener in listeners:
        listener.meet_arguments(args)
    from hf_ddp_ext import arguments

    if isinstance(args, DDPFields):  # the mixin does it
        original(args, *rest)
    else:
        arguments.post_init(args, lambda: original(args, *rest))


def _is_ddp_callback(callback: "TrainerCallback | type") -> bool:
    from hf_ddp_ext.callback import DDPCallback

    return issubclass(callback if isinstance(callback, type) else type(callback), DDPCallback)


def _add_our_callback(original: Callable[..., None], *args: "Trainer", **kwargs: object) -> None:
    from hf_ddp_ext.callback import DDPCallback

    call = inspect.signature(original).bind(*args, **kwargs)
    callbacks = list(call.arguments.get("callbacks") or ())
    if not any(map(_is_ddp_callback, callbacks)):
        added = DDPCallback()
        setattr(added, _IS_OURS, True)
        call.arguments["callbacks"] = [added, *callbacks]
    original(*call.args, **call.kwargs)
    cls = type(args[0])
    if listeners and not hasattr(cls.train, _IS_OURS):
        apply_for_good(cls, "train", functools.partial(_train, cls))
        setattr(cls.train, _IS_OURS, True)
    for listener in listeners:
        listener.meet_trainer(args[0])


def _train(cls: type["Trainer"], original: Callable[..., Any], trainer: "Trainer", *args: object, **kw: object) -> Any:
    """Let a listener surround `train`. It is put on the trainer's own class, outside a subclass's `train`."""
    call = functools.partial(original, trainer, *args, **kw)
    return listeners[-1].surround_train(trainer, call) if type(trainer).train is cls.train else call()


def _add_callback(original: Callable[..., None], trainer: "Trainer", callback: "TrainerCallback | type") -> None:
    if _is_ddp_callback(callback):
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [each for each in callbacks if _IS_OURS not in vars(each)]
    original(trainer, callback)
