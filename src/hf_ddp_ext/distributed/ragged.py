"""Padding and joining nested tensors, for `distributed_concat` and for evaluation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.log import ranks_by_value

_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_UNSUPPORTED = "an object of type "


def all_gather_concat(group: Group, tensor: object, num_total_examples: int | None, padding_index: float) -> object:
    """Collective: do the work of `hf_ddp_ext.distributed_concat`."""
    if num_total_examples is not None and num_total_examples < 0:
        raise ValueError(f"num_total_examples must be 0 or more, not {num_total_examples}.")
    own = map_leaves(_as_tensor, tensor)
    values = group.all_gather_object("distributed_concat()", _plain(own))
    outlines = [_outline(value) for value in values]
    if any(_UNSUPPORTED in outline for outline in outlines):
        raise TypeError(f"distributed_concat takes tensors, arrays, numbers and containers of them, {_held(outlines)}")
    if len(set(outlines)) > 1:
        raise ValueError(f"distributed_concat needs the same structure and dtypes on every rank, {_held(outlines)}")
    try:
        joined = concatenate(values, padding_index, like=own)
    except ValueError as error:
        raise ValueError(f"distributed_concat: {error}, {_held([_outline(each, True) for each in values])}") from None
    return map_leaves(lambda leaf: leaf[:num_total_examples], joined)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return rebuild(value, {key: map_leaves(function, part) for key, part in value.items()})
    if isinstance(value, list | tuple):
        return rebuild(value, [map_leaves(function, part) for part in value])
    return None if value is None else function(value)


def concatenate(parts: Sequence[Any], padding: float, like: Any = None) -> Any:
    """Join structures of tensors along the first dimension. Containers and devices follow `like`."""
    like = parts[0] if like is None else like
    if isinstance(like, Mapping):
        return rebuild(like, {key: concatenate([part[key] for part in parts], padding, like[key]) for key in like})
    if isinstance(like, list | tuple):
        return rebuild(like, [concatenate([part[i] for part in parts], padding, each) for i, each in enumerate(like)])
    if not isinstance(like, torch.Tensor):
        return like
    return concat_tensors(list(parts), padding, like.device)


def concat_tensors(
    tensors: list[torch.Tensor], padding: float, device: torch.device, places: torch.Tensor | None = None
) -> torch.Tensor:
    """Pad and join tensors. The list is emptied on the way, so that the parts can be freed as the result fills.

    `places` gives each row's position in the result.
    """
    tensors[:] = map(torch.atleast_1d, tensors)
    rank = max(tensors, key=lambda each: (len(each) > 0, each.dim())).dim()
    # A tensor with no rows may have any number of dimensions: torch.empty(0) is how one says "nothing".
    tensors[:] = [each for each in tensors if len(each) or each.dim() == rank]
    if any(each.dim() != rank for each in tensors):
        raise ValueError("tensors with different numbers of dimensions cannot be joined")
    shapes = [each.shape[1:] for each in tensors if len(each)] or [each.shape[1:] for each in tensors]
    shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    dtype = tensors[0].dtype
    fill = 0 if dtype == torch.bool or (padding < 0 and not dtype.is_signed) else padding
    result = torch.empty([sum(map(len, tensors)), *shape], dtype=dtype, device=device)
    end = len(result)
    while tensors:
        part = tensors.pop()
        rows = slice(end - len(part), end) if places is None else places[end - len(part) : end]
        end -= len(part)
        if list(part.shape[1:]) != shape:
            result[rows] = fill
        if len(part):
            result[(rows, *map(slice, part.shape[1:]))] = part.to(dtype)
    return result


def rebuild(like: Any, parts: Iterable[object]) -> Any:
    """Put new parts into a container of the same class."""
    if isinstance(like, tuple) and hasattr(like, "_fields"):
        return type(like)(*parts)  # type: ignore[arg-type]
    try:
        return type(like)(parts)
    except TypeError:  # such as a defaultdict
        return parts


def _as_tensor(leaf: object) -> torch.Tensor | str:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
        return torch.from_numpy(np.array(leaf))
    if type(leaf) in _NUMBER_TYPES:
        return torch.tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)])
    return _UNSUPPORTED + type(leaf).__name__  # raised after the exchange, so that every rank raises


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value


def _outline(value: object, shapes: bool = False) -> str:
    if isinstance(value, Mapping):
        keys = sorted(value, key=repr)
        return "{" + ", ".join(f"{key!r}: {_outline(value[key], shapes)}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(_outline(v, shapes) for v in value))
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape) if shapes else ''}"
    return str(value)


def _held(outlines: list[str]) -> str:
    return "but " + "; ".join(f"{ranks} held {text}" for text, ranks in ranks_by_value(enumerate(outlines)).items())
