"""Giving all training arguments the mixin's behaviour, and every Trainer the callback.

transformers is patched when the script imports it, and not before, because scripts set variables such as HF_HOME and
CUDA_VISIBLE_DEVICES ahead of their imports. The classes are changed in place, so pickles name transformers' own.
"""

import copy
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING

from hf_ddp_ext.patching import when_imported
from hf_ddp_ext.trainer.fields import DDPFields

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback, TrainingArguments

before_arguments: list[Callable[[], None]] = []
"""Functions to call whenever the script is about to set up training arguments."""
after_trainer: list[Callable[["Trainer"], None]] = []
"""Functions to call with each trainer that the script has built."""

_IS_OURS = "hf_ddp_ext_was_added"


@functools.cache
def install() -> None:
    when_imported("transformers.training_args", lambda module: _patch_arguments(module.TrainingArguments))
    when_imported("transformers.trainer", lambda module: _patch_trainer(module.Trainer))


def _patch_arguments(base: type["TrainingArguments"]) -> None:
    """A subclass that is defined from now on inherits the fields, as any dataclass does."""
    for cls in _with_subclasses(base):
        if not issubclass(cls, DDPFields):
            _add_fields(cls)
            _wrap_post_init(cls)
    base.__annotations__ = inspect.get_annotations(base) | typing.get_type_hints(DDPFields)

    def init_subclass(cls: type["TrainingArguments"], **options: object) -> None:
        super(base, cls).__init_subclass__(**options)
        if not issubclass(cls, DDPFields):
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
    stock = cls.__init__

    @functools.wraps(stock)
    def init(self: "TrainingArguments", *args: object, **kwargs: object) -> None:
        vars(self).update({name: kwargs.pop(name) for name in added if name in kwargs})
        stock(self, *args, **kwargs)

    cls.__init__ = init


def _wrap_post_init(cls: type["TrainingArguments"]) -> None:
    """Each class is wrapped and only the outermost wrapper acts, which is where the mixin would stand."""
    stock = cls.__post_init__
    if hasattr(stock, _IS_OURS):
        return

    @functools.wraps(stock)
    def post_init(self: "TrainingArguments", *args: object) -> None:
        for listener in before_arguments:
            listener()
        if type(self).__post_init__ is not post_init:
            stock(self, *args)
            return
        from hf_ddp_ext import arguments

        arguments.post_init(self, lambda: stock(self, *args))

    setattr(post_init, _IS_OURS, True)
    cls.__post_init__ = post_init


def _patch_trainer(cls: type["Trainer"]) -> None:
    stock_init, stock_add = cls.__init__, cls.add_callback

    def is_ddp_callback(callback: "TrainerCallback | type") -> bool:
        from hf_ddp_ext.callback import DDPCallback

        return issubclass(callback if isinstance(callback, type) else type(callback), DDPCallback)

    @functools.wraps(stock_init)
    def init(*args: "Trainer", **kwargs: object) -> None:
        from hf_ddp_ext.callback import DDPCallback

        call = inspect.signature(stock_init).bind(*args, **kwargs)
        callbacks = list(call.arguments.get("callbacks") or ())
        if not any(map(is_ddp_callback, callbacks)):
            setattr(added := DDPCallback(), _IS_OURS, True)
            call.arguments["callbacks"] = [added, *callbacks]
        stock_init(*call.args, **call.kwargs)
        for listener in after_trainer:
            listener(args[0])

    @functools.wraps(stock_add)
    def add_callback(self: "Trainer", callback: "TrainerCallback | type") -> None:
        if is_ddp_callback(callback):  # the script's own takes the place of ours
            callbacks = self.callback_handler.callbacks
            callbacks[:] = [each for each in callbacks if _IS_OURS not in vars(each)]
        stock_add(self, callback)

    cls.__init__, cls.add_callback = init, add_callback
