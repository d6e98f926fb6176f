"""One audit hook for all who listen, hidden from torch's compiler."""

import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from hf_ddp_ext.patching import when_imported
from hf_ddp_ext.runner import compat

Listener = Callable[[str, tuple[object, ...]], None]

_listeners: dict[str, Listener] = {}


def listen(events: Iterable[str], listener: Listener) -> None:
    """Call `listener` before each of these events, until the process ends. An event has one listener."""
    names = list(events)
    if not _listeners:
        sys.addaudithook(_hear)
    _listeners.update(dict.fromkeys(names, listener))

    def hide(dynamo: ModuleType) -> None:
        # Dynamo would trace each Python frame that starts during a compiled call.
        compat.never_compile(_hear)
        _listeners.update(dict.fromkeys(names, dynamo.disable(listener)))

    when_imported("torch._dynamo", hide)


def _hear(event: str, args: tuple[object, ...]) -> None:
    if event in _listeners:
        _listeners[event](event, args)
