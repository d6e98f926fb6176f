"""Noting who reads some fields of the training arguments.

This replaces `__getattribute__` of their class, and looks at the name of the calling module. Nothing plainer tells a
field that a loss reads at each step from one that a constructor has copied: the fields are plain attributes, and
loggers read them all. No variable of a frame is read.
"""

import inspect
from collections.abc import Callable, Collection
from types import FrameType

from transformers import TrainingArguments

from hf_ddp_ext.patching import Patcher

# Code that reads every field on another's behalf, and code that does so only to log or save them.
_COPYING = ("dataclasses", "copy", "copyreg", "hf_ddp_ext.arguments")
_COPYING_FUNCTIONS = ("to_dict", "to_json_string", "to_sanitized_dict", "__repr__", "__str__")
_STOCK = ("transformers.", "accelerate.", "torch.", "hf_ddp_ext.", "logging", "pickle")
_CHECKS = ("hf_ddp_ext.trainer.training.settings", "hf_ddp_ext.trials.checks.unused_fields")


class FieldReads:
    """Watches these fields until `patcher` closes."""

    def __init__(self, args: TrainingArguments, names: Collection[str], patcher: Patcher) -> None:
        self.by_anyone: set[str] = set()
        self.by_users: set[str] = set()
        """Those that code outside torch, transformers and accelerate has read."""
        self.in_bulk = False
        """Such code has read all fields at once, as through `vars(args)`."""
        self._args = args
        self._names = names
        if names:
            patcher.apply(type(args), "__getattribute__", self._get)

    def _get(self, original: Callable[[object, str], object], owner: object, name: str) -> object:
        if owner is self._args and (name == "__dict__" or (name in self._names and name not in self.by_users)):
            frame = inspect.currentframe()
            while frame and _module(frame) in (__name__, Patcher.__module__):
                frame = frame.f_back
            self._note(name, frame)
        return original(owner, name)

    def _note(self, name: str, frame: FrameType | None) -> None:
        is_direct = name != "__dict__"
        while frame and (_module(frame) in _COPYING or frame.f_code.co_name in _COPYING_FUNCTIONS or _is_inner(frame)):
            is_direct &= _is_inner(frame)
            frame = frame.f_back
        if frame is None or _module(frame) in _CHECKS:
            return
        is_users = not _module(frame).startswith(_STOCK)
        if is_direct:
            self.by_anyone.add(name)
            self.by_users |= {name} if is_users else set()
        else:
            self.in_bulk |= is_users


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_inner(frame: FrameType) -> bool:
    """Tell whether this is a comprehension, which before Python 3.12 has a frame of its own."""
    return frame.f_code.co_name in ("<dictcomp>", "<listcomp>", "<genexpr>")
