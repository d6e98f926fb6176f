"""The outputs of an evaluation's batches, and how they are joined into the arrays that metrics get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from hf_ddp_ext.distributed.ragged import concat_tensors, map_leaves, rebuild
from hf_ddp_ext.trainer.data.batches import IGNORED_LABEL, has_one_row_each

_HOST = torch.device("cpu")
OUTPUTS = ("predictions", "label_ids", "inputs", "losses")


@dataclass
class BatchResult:
    """What one batch, or one piece of it, gave."""

    place: int
    rows: int
    labels: int
    loss: torch.Tensor | float | None
    outputs: dict[str, object] = field(default_factory=dict)

    def move_to_host(self) -> None:
        self.loss = None if self.loss is None else float(self.loss)
        self.outputs = map_leaves(lambda leaf: leaf.cpu() if torch.is_tensor(leaf) else leaf, self.outputs)

    def size_in_bytes(self) -> int:
        sizes: list[int] = []
        map_leaves(lambda leaf: sizes.append(getattr(leaf, "nbytes", 0)), self.outputs)
        return sum(sizes)


def without_views(outputs: object) -> object:
    """Copy each tensor that is a part of a larger one, which it would otherwise keep alive."""

    def own(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
            return leaf
        return leaf.detach().clone() if leaf.untyped_storage().nbytes() > leaf.nbytes else leaf.detach()

    return map_leaves(own, outputs)


def join(
    records: Sequence[BatchResult], order: Sequence[int] | None = None, device: torch.device = _HOST
) -> dict[str, object]:
    """Take the outputs out of the records, and join them. `order` has the data set's index for each row."""
    places = None if order is None else torch.tensor(order).argsort(stable=True).argsort()
    joined: dict[str, object] = {}
    for record in records:
        record.outputs["losses"] = None if record.loss is None else torch.full([record.rows], float(record.loss))
    for name in OUTPUTS:
        rows = [record.rows for record in records if record.outputs.get(name) is not None]
        parts = [part for record in records if (part := record.outputs.pop(name, None)) is not None]
        has_places = places is not None and len(places) == sum(rows)
        joined[name] = _join(parts, rows, places if has_places else None, device)
    return joined


def _join(parts: list[object], rows: list[int], places: torch.Tensor | None, device: torch.device) -> object:
    """Join one output of all batches. The list is emptied, so that each part is freed when it has been copied."""
    if not parts or parts[0] is None:
        return None
    first = parts[0]
    if _has_an_entry_for_each_row(parts, rows):
        entries = [entry for part in parts for entry in part]  # type: ignore[attr-defined]
        return entries if places is None else [entries[index] for index in places.argsort().tolist()]
    if isinstance(first, Mapping | list | tuple):
        keys = list(first) if isinstance(first, Mapping) else list(range(len(first)))
        columns = [[part[key] for part in parts] for key in keys]  # type: ignore[index]
        parts.clear()
        joined = [_join(column, rows, places, device) for column in columns]
        return rebuild(first, dict(zip(keys, joined, strict=True)) if isinstance(first, Mapping) else joined)
    if not isinstance(first, torch.Tensor | np.ndarray):
        return list(parts)
    tensors = [torch.as_tensor(part) for part in parts]
    parts.clear()
    by_row = [tensor.shape[:1] for tensor in tensors] == [(count,) for count in rows]
    return concat_tensors(tensors, IGNORED_LABEL, device, places if by_row else None)


def _has_an_entry_for_each_row(parts: list[object], rows: list[int]) -> bool:
    """Tell a list such as one of each image's boxes from a list of tensors that each cover the whole batch."""
    if not all(isinstance(part, list) and len(part) == count for part, count in zip(parts, rows, strict=True)):
        return False
    return len(set(rows)) > 1 or not all(map(has_one_row_each, parts, rows))


def as_arrays(outputs: object) -> object:
    def convert(leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy()

    return map_leaves(convert, outputs)
