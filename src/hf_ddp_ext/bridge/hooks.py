"""Changing an object for the length of one call, and wrapping Trainer's entry points."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_MISSING = object()


class Hooks(ExitStack):
    """Changes to single objects that are undone on leaving. They sit outside any subclass's overrides."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if before is _MISSING:
            self.callback(vars(owner).pop, name, None)
        else:
            self.callback(setattr, owner, name, before)

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called with the original method first."""
        self.set(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def after(self, owner: Any, name: str, action: Callable[[Any], object]) -> None:
        """`action` is called with the method's result."""

        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            action(result)
            return result

        self.around(owner, name, wrapper)


def wrap_entry_points(cls: type, wrappers: dict[str, Callable[..., Any]], applies: Callable[[Any], bool]) -> None:
    """Send each named method through its wrapper, for those instances only to which it `applies`."""

    def wrap(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def entry(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not applies(self):
                return method(self, *args, **kwargs)
            return wrapper(self, functools.partial(method, self), *args, **kwargs)

        return entry

    for name, wrapper in wrappers.items():
        setattr(cls, name, wrap(getattr(cls, name), wrapper))
