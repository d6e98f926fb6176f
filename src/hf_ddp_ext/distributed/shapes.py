"""Whether a value that was read as JSON has the type that its reader expects."""

from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin


def fits(value: object, shape: Any) -> bool:
    """`shape` is a type annotation. JSON has a list in place of a tuple, and a dict in place of a dataclass."""
    kind = get_origin(shape) or shape
    parts = get_args(shape)
    if kind is UnionType:
        return any(fits(value, part) for part in parts)
    if kind is tuple:
        return isinstance(value, list) and len(value) == len(parts) and all(map(fits, value, parts))
    if kind is list and parts:
        return isinstance(value, list) and all(fits(item, parts[0]) for item in value)
    if is_dataclass(kind):
        return isinstance(value, dict) and _has_fields(value, shape)
    return isinstance(value, int | float if kind is float else kind)


def _has_fields(value: dict[str, object], dataclass: Any) -> bool:
    types = {each.name: each.type for each in fields(dataclass)}
    required = {each.name for each in fields(dataclass) if each.default is each.default_factory is MISSING}
    return required <= value.keys() <= types.keys() and all(fits(item, types[name]) for name, item in value.items())
