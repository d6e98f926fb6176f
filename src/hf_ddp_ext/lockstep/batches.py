"""Measuring and splitting a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

IGNORED_LABEL = -100


def rows(batch: Any) -> int:
    """0 if the batch has nothing to tell it by."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 0
    if isinstance(batch, Mapping):
        # Images may come as flat patches, so ids and labels are the better guide.
        parts = [batch[key] for key in ("input_ids", "labels") if key in batch] + list(batch.values())
        tensors = [part for part in parts if isinstance(part, torch.Tensor | np.ndarray | Mapping)]
        lists = [len(part) for part in parts if isinstance(part, list | tuple)]
        return next(filter(None, [*map(rows, tensors), *lists]), 0)
    if isinstance(batch, list | tuple) and batch:
        return rows(batch[0]) if isinstance(batch[0], torch.Tensor) else len(batch)
    return 0


def targets(batch: Any, kind: str) -> int | None:
    """How many class or token labels a mean loss is taken over. None if the batch has other labels, or none."""
    if not isinstance(batch, Mapping) or kind == "unaligned":
        return None
    labels = batch.get("shift_labels")
    if labels is None:
        labels = batch.get("labels")
        if kind == "shifted" and isinstance(labels, torch.Tensor) and labels.dim() > 1:
            labels = labels[..., 1:]
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return None
    return int(labels.ne(IGNORED_LABEL).sum())


def split(batch: Any, limit: int | None) -> list[Any]:
    """Pieces of at most `limit` rows. Whatever does not have one entry for each row goes to all pieces."""
    count = rows(batch)
    if limit is None or count <= limit:
        return [batch]

    def cut(value: Any, start: int) -> Any:
        if isinstance(value, Mapping):
            return {key: cut(part, start) for key, part in value.items()}
        sized = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim)
        return value[start : start + limit] if sized and len(value) == count else value

    return [cut(batch, start) for start in range(0, count, limit)]


def shape(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return ", ".join(f"{key} {shape(part)}" for key, part in batch.items() if hasattr(part, "shape"))
    return str(list(batch.shape)) if hasattr(batch, "shape") else f"{rows(batch)} rows"
