"""One audit hook for all who listen, hidden from torch's compiler."""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from hf_ddp_ext.patching import when_imported
from hf_ddp_ext.runner import compat

Listener = Callable[[str, tuple[object, ...]], None]

_listeners: dict[str, dict[Listener, Listener]] = {}
"""By event, each listener and the function that calls it."""


def listen(events: Iterable[str], listener: Listener) -> None:
    """Call `listener` before each of these events, until the process ends."""
    if not _listeners:
        sys.addaudithook(_hear)
    tables = [_listeners.setdefault(event, {}) for event in events]

    def register(function: Listener) -> None:
        for table in tables:
            table[listener] = function

    def hide(dynamo: ModuleType) -> None:
        # Dynamo would trace each Python frame that starts during a compiled call.
        compat.never_compile(_hear)
        register(dynamo.disable(listener))

    register(listener)
    when_imported("torch._dynamo", hide)


def _hear(event: str, args: tuple[object, ...]) -> None:
    if event in _listeners:
        for function in list(_listeners[event].values()):
            function(event, args)
