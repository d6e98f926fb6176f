"""Measuring a batch, and cutting it into pieces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import Trainer

from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import state as internals

IGNORED_LABEL = -100
Collator = Callable[[list[object]], object]


@dataclass
class MicroBatch:
    """One batch from a loader, still on the host, with what is known about it."""

    data: object
    rows: int
    """The number of examples."""
    rows_are_known: bool
    """False if the loader did not say, and `rows` was read from the batch's shapes."""
    labels: int
    """How many class or token labels a mean loss is taken over. It equals `rows` for other kinds of label."""
    num_items: int | None
    """What Trainer would pass as `num_items_in_batch` for this batch alone."""
    examples: Sequence[object] | None = None
    """The examples themselves, where a piece of the batch can only be had by collating again."""

    def weight(self, by_row: bool | None) -> int:
        return self.rows if by_row else self.labels


class BatchMeter:
    """Counts the rows and labels of a trainer's batches. It never reads from a device unless a batch is on one."""

    def __init__(self, trainer: Trainer, training: bool) -> None:
        self._trainer = trainer
        self._training = training
        self._kind = models.label_kind(trainer)
        self._batch_size = internals.train_batch_size(trainer) if training else trainer.args.eval_batch_size

    def measure(self, data: object, rows: int | None, examples: Sequence[object] | None = None) -> MicroBatch:
        count = rows or _rows_by_shape(data) or self._batch_size
        items = internals.count_items(self._trainer, data) if isinstance(data, Mapping) else None
        # Before 5.10, Trainer also counts a causal model's first label. Training follows it, so stock's results hold.
        labels = items if items is not None and self._training and self._kind != "unaligned" else self._labels(data)
        return MicroBatch(data, count, rows is not None, count if labels is None else labels, items, examples)

    def _labels(self, data: object) -> int | None:
        if not isinstance(data, Mapping) or self._kind == "unaligned":
            return None
        labels = data.get("shift_labels")
        if labels is None:
            names = ["labels"] if "labels" in data else [name for name in self._trainer.label_names if name in data]
            labels = data[names[0]] if len(names) == 1 else None
            if self._kind == "shifted" and isinstance(labels, torch.Tensor) and labels.dim() > 1:
                labels = labels[..., 1:]
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        return int(labels.ne(IGNORED_LABEL).sum())

    def can_split(self, batch: MicroBatch) -> bool:
        """Tell whether a piece of the batch is known to be the batch of fewer examples."""
        if batch.examples is not None:
            return True
        # A collator may stack several rows for each example, so a count from the shapes alone is not enough.
        trusted = batch.rows_are_known or batch.rows <= self._batch_size or models.has_stock_loss(self._trainer)
        return trusted and has_one_row_each(batch.data, batch.rows)

    def split(self, batch: MicroBatch, limit: int | None, collate: Collator) -> list[MicroBatch]:
        """Return pieces of at most `limit` examples, or the whole batch if it cannot be split."""
        if limit is None or batch.rows <= limit or not self.can_split(batch):
            return [batch]
        parts = [slice(start, min(start + limit, batch.rows)) for start in range(0, batch.rows, limit)]
        if (examples := batch.examples) is not None:
            return [self.measure(collate(copies(examples[part])), part.stop - part.start) for part in parts]
        return [self.measure(_cut(batch.data, part, batch.rows), part.stop - part.start) for part in parts]


def copies(examples: Sequence[object]) -> list[object]:
    """Copy each example's outer dict, from which collators often pop the label."""
    return [dict(example) if type(example) is dict else example for example in examples]


def has_one_row_each(data: object, rows: int) -> bool:
    return set(_first_sizes(data)) == {rows}


def _first_sizes(data: object) -> Iterator[int]:
    """Yield the length of each part. A list inside a mapping has an entry for each row, and a tuple has fields."""
    if isinstance(data, Mapping):
        for part in data.values():
            yield from [len(part)] if isinstance(part, list) else _first_sizes(part)
    elif isinstance(data, list | tuple):
        for part in data:
            yield from _first_sizes(part)
    elif isinstance(data, torch.Tensor | np.ndarray):
        yield from data.shape[:1]
    elif not (data is None or isinstance(data, str | int | float)):
        yield 0  # an object that we cannot cut


def _cut(data: object, part: slice, rows: int) -> object:
    if isinstance(data, Mapping):
        return {key: each[part] if isinstance(each, list) else _cut(each, part, rows) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(_cut(each, part, rows) for each in data)
    return data[part] if isinstance(data, torch.Tensor | np.ndarray) and data.ndim else data


def _rows_by_shape(data: object) -> int | None:
    """For loaders that do not say: the length that all parts share, or else that of the labels."""
    sizes = set(_first_sizes(data))
    if len(sizes) != 1 and isinstance(data, Mapping) and "labels" in data:
        sizes = set(_first_sizes({"labels": data["labels"]}))
    return sizes.pop() if len(sizes) == 1 else None


def describe(data: object) -> str:
    if isinstance(data, Mapping):
        return ", ".join(f"{key} {describe(part)}" for key, part in data.items() if hasattr(part, "shape"))
    return str(list(data.shape)) if hasattr(data, "shape") else type(data).__name__
