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

from hf_ddp_ext.errors import UnsupportedVersion
from hf_ddp_ext.patches import PATCHES

_MISSING = object()
Function = Callable[..., Any]


_LISTED = {
    (patch.function.partition(".")[2], patch.target.partition(".")[2])
    for patch in chain.from_iterable(PATCHES.values())
}


class Patcher(ExitStack):
    """Changes to single objects that are undone on leaving. They sit outside any subclass's overrides."""

    def __init__(self) -> None:
        super().__init__()
        self.awaited: set[str] = set()
        """The targets that were given to `expect`, and have not been called since."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Give an attribute another value. A private one must exist. To replace a function, use `apply`."""
        if name.startswith("_") and not hasattr(owner, name):
            raise UnsupportedVersion(f"{getattr(owner, '__name__', type(owner).__name__)}.{name} is gone.")
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is not _MISSING:
            self.callback(setattr, owner, name, before)
        elif isinstance(owner, type):
            self.callback(delattr, owner, name)
        else:
            self.callback(vars(owner).pop, name, None)

    def apply(self, owner: object, target: str, function: Function) -> None:
        """Put `function` in place of the one at `target`, a dotted path from `owner`. It gets the original first."""
        holder, name = _place(owner, target, function)
        self.set(holder, name, _replacement(holder, name, function))

    def expect(self, owner: object, target: str, function: Function) -> None:
        """Do what `apply` does, and keep the target in `awaited` until its first call."""
        holder, name = _place(owner, target, function)

        def noting(*args: object, **kwargs: object) -> object:
            self.awaited.discard(target)
            return function(*args, **kwargs)

        self.awaited.add(target)
        self.set(holder, name, _replacement(holder, name, noting))


def apply_for_good(owner: object, target: str, function: Function) -> None:
    """Do what `Patcher.apply` does, until the process ends."""
    holder, name = _place(owner, target, function)
    setattr(holder, name, _replacement(holder, name, function))


def _place(owner: object, target: str, function: Function) -> tuple[object, str]:
    """Return the object that holds the target, and the target's name there."""
    while isinstance(function, functools.partial):
        function = function.func
    if (function.__qualname__, target) not in _LISTED:
        raise KeyError(f"patches.py has no row that puts {function.__qualname__} in place of {target}.")
    *path, name = target.split(".")
    return functools.reduce(getattr, path, owner), name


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
