"""Hashes of a data set's rows, which depend neither on the class that holds them, nor on column names or padding."""

import hashlib
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.trainer_utils import has_length

from hf_ddp_ext.trainer.compat.loaders import Loader, rows_of_table
from hf_ddp_ext.trainer.data.random_state import RandomState

Hashes = NDArray[np.uint64]
# pyarrow's tables and arrays, which are there whenever a data set of `datasets` is.
Arrow = Any
# One column of some rows, as a list, a NumPy array or an Arrow array.
Values = Any
Block = dict[str, Values]

LABELS = ("labels", "label", "label_ids", "targets")
_TOKENS = re.compile(
    r".*(_ids|mask.*|_positions|pixel_values.*)|(.*_)?(length|offsets|offset_mapping|input_features|input_values)"
)
_MASK = "attention_mask"
_IGNORED_LABEL = -100
_READING_S = 1.0
"""How long one pass over a data set's rows may take."""
_BLOCK_ROWS = 256
_BLOCK_S = 0.02
"""Rows that are slow to read tend to be large, so fewer of them are held at once."""
_ARROW_BYTES = 256 << 20
"""Of a larger table, only a sample is read."""
_ARROW_BLOCK_BYTES = 8 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)
_STRIDE = 2_147_483_647  # a prime, so that its multiples visit every row once


@dataclass
class RowHashes:
    """The hashes of the rows that were read, in a fixed order that spreads a sample over the whole data set."""

    count: int
    """How many rows the data set has."""
    columns: dict[str, Hashes]
    """One hash for each row that was read. The labels are called "labels", whatever their column's name."""
    tokens: set[str]
    """The columns that depend on how rows are tokenised, cut, or turned into pixels or audio features."""
    is_whole: bool
    """Whether all rows were read."""

    def rows(self) -> Hashes:
        """Return one hash for each row that was read, of all its columns."""
        return _joined(self.columns.values())

    def untokenized(self) -> dict[str, Hashes]:
        """Return the columns that stay the same however the rows are tokenised or cut."""
        return {name: column for name, column in self.columns.items() if name not in self.tokens}


def read(data: Loader, columns: Collection[str] | None = None, pad_token: int = 0) -> RowHashes | None:
    """Hash the given columns, or all, but for those that are augmented at random. `pad_token` adds nothing.

    Return None for a stream, which is never read, and for data of which no column can be hashed.
    """
    if isinstance(data, torch.utils.data.IterableDataset) or not (has_length(data) and hasattr(data, "__getitem__")):
        return None
    try:
        with RandomState.preserved():
            arrow = rows_of_table(data)
            hashes = _of_rows(data, columns, pad_token) if arrow is None else _of_table(*arrow, columns, pad_token)
    except Exception:
        return None  # Whatever is wrong with the data, training will say so better.
    return hashes if hashes.columns else None


def total(hashes: Hashes) -> str:
    """Return a digest that does not depend on the order of the hashes."""
    return f"{int(_mixed(hashes + _ODD).sum(dtype=np.uint64)):016x}"


# Reading a data set in blocks.


def _of_rows(data: Loader, columns: Collection[str] | None, pad_token: int) -> RowHashes:
    """Read the rows twice, and keep the columns that were the same both times."""
    first = _of_blocks(_blocks_of_rows(data, len(data), _READING_S), len(data), columns, pad_token)
    if type(data) is list:
        return first
    second = _of_blocks(_blocks_of_rows(data, len(first.rows()), 2 * _READING_S), len(data), columns, pad_token)
    stable = {name: each for name, each in second.columns.items() if (each == first.columns[name][: len(each)]).all()}
    return RowHashes(len(data), stable, second.tokens & stable.keys(), second.is_whole)


def _blocks_of_rows(data: Loader, count: int, seconds: float) -> Iterator[Block]:
    deadline = time.monotonic() + seconds
    size = len(data)
    names = list(_fields(data[0]))
    done = 0
    while done < count and time.monotonic() < deadline:
        block_deadline = time.monotonic() + _BLOCK_S
        rows = []
        for place in range(done, min(count, done + _BLOCK_ROWS)):
            rows.append(_fields(data[place * _STRIDE % size]))
            if time.monotonic() > block_deadline:
                break
        done += len(rows)
        yield {name: [row.get(name) for row in rows] for name in names}


def _fields(row: object) -> Mapping[str, object]:
    plain = _plain(row)
    if isinstance(plain, Mapping):
        return plain
    return {str(place): part for place, part in enumerate(row if isinstance(row, tuple) else [row])}


def _of_table(table: Arrow, indices: NDArray[np.int64], columns: Collection[str] | None, pad_token: int) -> RowHashes:
    """Hash a data set of `datasets` as it is stored, without any transform that runs on reading."""
    table = table.select([name for name in table.column_names if columns is None or name in (*columns, _MASK)])
    count = len(indices)
    row_bytes = 1 + table.nbytes // table.num_rows
    wanted = count if count * row_bytes <= _ARROW_BYTES else 1 + _ARROW_BYTES // 8 // row_bytes
    chosen = indices[np.arange(wanted) * _STRIDE % count]
    order = np.argsort(chosen)
    hashes = _of_blocks(_blocks_of_table(table, chosen[order], row_bytes), count, columns, pad_token)
    back = np.argsort(order)
    hashes.columns = {name: each[back] for name, each in hashes.columns.items()}
    return hashes


def _blocks_of_table(table: Arrow, sorted_indices: NDArray[np.int64], row_bytes: int) -> Iterator[Block]:
    """Take the rows from one block at a time, since Arrow's `take` would first join the whole table in memory."""
    start = 0
    for block in table.to_batches(1 + _ARROW_BLOCK_BYTES // row_bytes):
        low, high = np.searchsorted(sorted_indices, [start, start + block.num_rows])
        if high > low:
            yield dict(zip(block.schema.names, block.take(sorted_indices[low:high] - start).columns, strict=True))
        start += block.num_rows


def _of_blocks(blocks: Iterable[Block], count: int, columns: Collection[str] | None, pad_token: int) -> RowHashes:
    parts = dict[str, list[Hashes]]()
    tokens = set[str]()
    for block in blocks:
        mask = _sequences(block[_MASK]) if _MASK in block else None
        wanted = {name: values for name, values in block.items() if columns is None or name in columns}
        label = next((name for name in LABELS if name in wanted), None)
        for name, values in wanted.items():
            key = "labels" if name == label else str(name)
            if _TOKENS.fullmatch(key) or (name in LABELS and _holds_integer_sequences(values)):
                tokens.add(key)
            parts.setdefault(key, []).append(_hashes(values, mask, pad_token if key in tokens else 0))
    hashes = {name: np.concatenate(each) for name, each in parts.items()}
    return RowHashes(count, hashes, tokens, all(len(each) == count for each in hashes.values()))


def _holds_integer_sequences(values: Values) -> bool:
    first = _plain(values[0].as_py() if _is_arrow(values) else values[0])
    return _is_sequence(first) and len(first) > 0 and isinstance(first[0], Integral)


# Hashing a column. Zero hashes to zero at every level, so padding with zeros adds nothing.


@dataclass
class _Sequences:
    """The hashed items of one sequence for each row, laid end to end."""

    items: Hashes
    lengths: NDArray[np.int64]

    def sums(self, terms: NDArray[Any]) -> Hashes:
        """Add up one term for each item, by row."""
        running = np.append(np.uint64(0), terms.cumsum(dtype=np.uint64))
        ends = self.lengths.cumsum()
        return running[ends] - running[ends - self.lengths]

    def without_padding(self, mask: "_Sequences") -> "_Sequences":
        """Drop the masked items, if the mask belongs to these sequences."""
        if not np.array_equal(self.lengths, mask.lengths):
            return self
        keep = mask.items != 0
        dropped = self.items[~keep]
        if (dropped != dropped[:1]).any():
            return self  # That is no padding. The lengths agree by chance, as a translation's labels may.
        return _Sequences(self.items[keep], self.sums(keep).astype(np.int64))

    def hashes(self) -> Hashes:
        places = np.arange(len(self.items)) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths)
        return self.sums(_mixed(self.items * (2 * places + 1).astype(np.uint64)))


def _hashes(values: Values, mask: _Sequences | None = None, pad_token: int = 0) -> Hashes:
    """Return one hash for each of the values."""
    if (numbers := _numbers(values)) is not None:
        return _of_numbers(numbers)
    if (sequences := _sequences(values)) is not None:
        if pad_token:
            sequences.items[sequences.items == _hashes([pad_token])[0]] = 0
        return (sequences.without_padding(mask) if mask else sequences).hashes()
    if _is_arrow(values) and hasattr(values, "field") and values.type.num_fields:
        return _of_fields({field.name: part for field, part in zip(values.type, values.flatten(), strict=True)})
    return np.array([_hash(each) for each in (values.to_pylist() if _is_arrow(values) else values)], np.uint64)


def _hash(value: object) -> int:
    value = _plain(value)
    if isinstance(value, str):
        value = _without_folder(value).encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest(), "little")
    if isinstance(value, Mapping) and value:
        return int(_of_fields({key: [part] for key, part in value.items()})[0])
    if isinstance(value, Real | np.bool_):
        return int(_hashes([value if isinstance(value, Integral) else float(value)])[0])
    return int(_hashes([value])[0]) if _is_sequence(value) else 0


def _of_numbers(numbers: NDArray[Any]) -> Hashes:
    """Hash numbers, so that each is the same in any precision, and as an integer."""
    exact = (numbers.astype(np.float32) if numbers.dtype.kind == "f" else numbers).astype(np.float64)
    exact[(exact == 0) | (exact == _IGNORED_LABEL) | np.isnan(exact)] = 0
    return _mixed(exact.view(np.uint64))


def _of_fields(fields: Block) -> Hashes:
    return _joined(_hashes(values) * np.uint64(_hash(str(name)) | 1) for name, values in fields.items())


def _numbers(values: Values) -> NDArray[Any] | None:
    if _is_arrow(values):
        if not re.match(r"u?int|(half)?float|double|bool", str(values.type)):
            return None
        values = values.to_numpy(zero_copy_only=False)
    if isinstance(values, list) and all(issubclass(kind, Real) for kind in set(map(type, values))):
        values = np.array(values)
    return values if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf" else None


def _sequences(values: Values) -> _Sequences | None:
    if _is_arrow(values):
        values = getattr(values, "storage", values)
        if not hasattr(values, "value_lengths"):
            return None
        return _Sequences(_hashes(values.flatten()), values.value_lengths().fill_null(0).to_numpy().astype(np.int64))
    if isinstance(values, np.ndarray) and values.ndim > 1:
        items = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        return _Sequences(_hashes(items), np.full(len(values), values.shape[1]))
    rows = [_plain(each) for each in values]
    if not all(map(_is_sequence, rows)):
        return None
    are_like_arrays = all(isinstance(each, np.ndarray) and each.shape[1:] == rows[0].shape[1:] for each in rows)
    joined = np.concatenate(rows) if are_like_arrays else list(chain.from_iterable(rows))
    return _Sequences(_hashes(joined), np.array([len(each) for each in rows], np.int64))


def _plain(value: Any) -> Any:
    """Return a tensor or an image as an array or a number, and a dataclass as its fields."""
    if type(value) in (list, dict, str):
        return value
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if hasattr(value, "__array_interface__"):
        return np.asarray(value)[()]
    return vars(value) if hasattr(value, "__dataclass_fields__") else value


def _is_arrow(values: Values) -> bool:
    return hasattr(values, "to_pylist")


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _without_folder(text: str) -> str:
    """Return a file's path as its name alone, so that a row stays the same when the files are copied elsewhere."""
    return os.path.basename(text) if os.sep in text and len(text) < 1024 and os.path.isfile(text) else text


def _mixed(values: Hashes) -> Hashes:
    values = (values ^ (values >> np.uint64(31))) * _ODD
    values = (values ^ (values >> np.uint64(29))) * _ODD
    return values ^ (values >> np.uint64(32))


def _joined(columns: Iterable[Hashes]) -> Hashes:
    joined: Hashes = np.sum([_mixed(each) for each in columns], axis=0, dtype=np.uint64)
    return joined
