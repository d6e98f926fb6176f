"""Replacing the functions that `patches.py` lists, changing a value for a while, and acting on an import."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from itertools import chain
from types import ModuleType
from typing import Any

from hf_ddp_ext.patches import PATCHES

_MISSING = object()
Function = Callable[..., Any]


def _targets() -> dict[str, list[list[str]]]:
    found: dict[str, list[list[str]]] = {}
    for patch in chain.from_iterable(PATCHES.values()):
        found.setdefault(patch.function, []).append(patch.target.split(".")[1:])
    return found


_TARGETS = _targets()


class Patcher(ExitStack):
    """Changes to single objects that are undone on leaving. They sit outside any subclass's overrides."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Give an attribute another value. To replace a function, use `apply`."""
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is not _MISSING:
            self.callback(setattr, owner, name, before)
        elif isinstance(owner, type):
            self.callback(delattr, owner, name)
        else:
            self.callback(vars(owner).pop, name, None)

    def apply(self, owner: object, *functions: Function) -> None:
        """Put each function where its rows in `patches.py` say. It may be a bound method, or a `partial`."""
        for function in functions:
            for holder, name in _places(owner, function):
                self.set(holder, name, _replacement(holder, name, function))


def apply_for_good(owner: object, *functions: Function) -> None:
    for function in functions:
        for holder, name in _places(owner, function):
            setattr(holder, name, _replacement(holder, name, function))


def _places(owner: object, function: Function) -> list[tuple[object, str]]:
    while isinstance(function, functools.partial):
        function = function.func
    name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
    return [(functools.reduce(getattr, path, owner), last) for *path, last in _TARGETS[name]]


def _replacement(holder: object, name: str, function: Function) -> Function:
    """On a class, the original is unbound, and `function` gets the instance after it."""
    original = getattr(holder, name)

    def method(*args: object, **kwargs: object) -> object:
        return function(original, *args, **kwargs)

    # Libraries read the names and signatures of the methods that they call.
    replacement = method if isinstance(holder, type) else functools.partial(function, original)
    return functools.update_wrapper(replacement, original, updated=())


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """An import finder that lets the others find one module, and calls `action` once that module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec and spec.loader:
            stock = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                stock(module)
                if module.__name__ == name:  # a loader may serve several modules
                    self._action(module)

            vars(spec.loader)["exec_module"] = exec_module
        return spec
