"""Categorical choices, which must stay the same choices after a trip between ranks or through a storage."""

from collections.abc import Sequence


class StoredTuple(tuple[object, ...]):
    """A tuple that equals the list which a storage's JSON makes of it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and as_stored(self) == as_stored(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return tuple, (list(self),)


def as_stored(value: object) -> object:
    if isinstance(value, dict):
        return {key: as_stored(part) for key, part in value.items()}
    return [as_stored(part) for part in value] if isinstance(value, list | tuple) else value


def for_storage(choice: object) -> object:
    if isinstance(choice, tuple):
        return StoredTuple(choice)
    return as_stored(choice)


def position(choices: Sequence[object], value: object) -> int | None:
    """Find a value among the choices. 1, 1.0 and True are equal, so the same object or type comes first."""
    equal = [
        index
        for index, choice in enumerate(choices)
        if choice is value or as_stored(choice) == as_stored(value) or (choice != choice and value != value)
    ]
    return min(equal, key=lambda index: type(choices[index]) is not type(value), default=None)


def places(first: Sequence[object], second: Sequence[object]) -> list[int] | None:
    """Return where each of `first` is in `second`, if they hold the same choices. A set's order differs by process."""
    if len(first) != len(second):
        return None
    free = list(range(len(second)))
    found = []
    for one in first:
        place = next((index for index in free if _may_be_copy(one, second[index])), None)
        if place is None:
            return None
        free.remove(place)
        found.append(place)
    return found


def _may_be_copy(one: object, other: object) -> bool:
    """Tell whether two objects may be the same one, pickled twice. Copies of most objects do not compare equal."""
    if type(one) is not type(other) or getattr(one, "__qualname__", None) != getattr(other, "__qualname__", None):
        return False
    return type(one).__eq__ is object.__eq__ or one == other
