"""Changing an object for the length of one call."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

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
