"""An exception's likeness on another rank, so that a user's `except` clause does the same there.

The exception itself is not sent: many cannot be pickled, or cannot be rebuilt from their pickle.
"""

from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, TypeVar

from hf_ddp_ext import masking

_TEXT_CHARS = 20_000
_Error = TypeVar("_Error", bound=BaseException)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def describe(error: BaseException) -> dict[str, Any]:
    """Its classes and its attributes. Those that are not numbers or text may be huge, and become None."""
    kind = type(error)
    slots = [name for name in dir(kind) if isinstance(getattr(kind, name, None), MemberDescriptorType)]
    values = {name: getattr(error, name, None) for name in (*vars(error), *slots) if not name.startswith("__")}
    return {
        "classes": [name_of(each) for each in kind.__mro__],
        "attributes": {name: _plain(name, value) for name, value in values.items()},
    }


def _plain(name: str, value: object) -> object:
    if type(value) is str:
        return masking.mask_value(name, value)[:_TEXT_CHARS]
    return value if type(value) in (bool, int, float) else None


def build(base: type[_Error], description: dict[str, Any]) -> _Error:
    """An instance of `base`, and of the nearest described class that this process has. No `__init__` of theirs runs."""
    known = _exception_classes()
    originals = (known[name] for name in description.get("classes", ()) if name in known)
    error = next((made for original in originals if (made := _blank(base, original)) is not None), None)
    if error is None:
        return base()
    for name, value in description["attributes"].items():
        with suppress(AttributeError, TypeError):
            setattr(error, name, value)
    return error


def _exception_classes() -> dict[str, type]:
    """Also those defined inside a function, which no module holds. Of two with one name, the later wins."""
    classes: list[type] = [BaseException]
    for each in classes:
        classes.extend(type.__subclasses__(each))
    return {name_of(each): each for each in classes}


def _blank(base: type[_Error], original: type) -> _Error | None:
    with suppress(Exception):  # it may forbid subclasses, in any way it likes
        kind: Any = type(base.__name__, (base, original), {"__module__": "hf_ddp_ext"})
        for maker in kind.__mro__:
            with suppress(TypeError):  # a class with a layout of its own, such as OSError, must do the allocation
                if isinstance(error := maker.__new__(kind), base):
                    return error
    return None
