"""Changing an object for the length of one call, and a module when it is imported."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType

_MISSING = object()


class Patcher(ExitStack):
    """Changes to single objects that are undone on leaving. They sit outside any subclass's overrides."""

    def set(self, owner: object, name: str, value: object) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self.callback(vars(owner).pop, name, None)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Send calls of a method to `wrapper`, which gets the original method as its first argument."""
        original = getattr(owner, name)
        # Libraries read the names and signatures of the methods that they call.
        self.set(owner, name, functools.update_wrapper(functools.partial(wrapper, original), original, updated=()))


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """An import finder that lets the others find one module, and calls `action` once that module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_asking = name, action, False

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
