"""Digests of a data set's content, which stay the same in another process, place or order of the rows."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.trainer_utils import has_length

from hf_ddp_ext.search.coordinator.changes import SAMPLE, WHOLE, Digests
from hf_ddp_ext.trainer.compat.loaders import Loader, rows_of_table
from hf_ddp_ext.trainer.data.random_state import RandomState

Hashes = NDArray[np.uint64]
# pyarrow's arrays, which are there whenever a data set of `datasets` is.
Arrow = Any

_READING_S = 1.0
"""How long one pass over a data set's rows may take. What it has not reached by then is not compared."""
_ARROW_BYTES = 256 << 20
_ARROW_BLOCK_BYTES = 8 << 20
_LABELS = ("labels", "label", "label_ids", "targets")
_ODD = np.uint64(0x9E3779B97F4A7C15)
_STRIDE = 2_147_483_647  # a prime, so that its multiples visit every row once


def of_data(data: Loader, columns: Collection[str] | None) -> Digests:
    """`columns` are those that reach the model, if others are dropped. A stream is never read."""
    if isinstance(data, torch.utils.data.IterableDataset) or not (has_length(data) and hasattr(data, "__getitem__")):
        return {}
    digests = {"rows": str(len(data))}
    # Whatever is wrong with the data, training will say so better.
    with suppress(Exception), RandomState.preserved():
        if (arrow := rows_of_table(data)) is not None:
            return digests | _of_table(*arrow, columns)
        digests |= _of_labels(data)
        digests |= _of_rows(data, columns)
    return digests


def _total(hashes: Hashes) -> str:
    """A sum does not depend on the order."""
    return f"{int(_mixed(hashes).sum(dtype=np.uint64)):016x}"


def _mixed(values: Hashes) -> Hashes:
    values = (values ^ (values >> np.uint64(31)) ^ _ODD) * _ODD
    return (values ^ (values >> np.uint64(29))) * _ODD


def _joined(columns: Sequence[Hashes]) -> Hashes:
    rows = columns[0]
    for column in columns[1:]:
        rows = _mixed(rows) + column
    return rows


# Data sets that are read row by row.


def _of_labels(data: Loader) -> Digests:
    """Labels that lie in memory are all hashed, even if there is no time for all rows."""
    held = {name: getattr(data, name, None) for name in _LABELS}
    if type(data) is list and isinstance(data[0], Mapping):
        held = {name: [row.get(name) for row in data] for name in _LABELS if isinstance(data[0].get(name), Real)}
    for name, labels in held.items():
        if isinstance(labels, list | np.ndarray | torch.Tensor) and len(labels) == len(data):
            with suppress(ValueError, TypeError):  # they are ragged, or no numbers
                numbers = np.asarray(labels, np.float32).reshape(len(data), -1).view(np.uint32).astype(np.uint64)
                places = np.arange(numbers.shape[1], dtype=np.uint64) * _ODD
                return {name: _total(_mixed(numbers + places).sum(1, dtype=np.uint64))}
    return {}


def _of_rows(data: Loader, columns: Collection[str] | None) -> Digests:
    """A field that differs between two readings is augmented at random, and is left out."""
    first = _read(data, len(data), columns, _READING_S)
    second = first if type(data) is list else _read(data, len(first), columns, 2 * _READING_S)
    rows = first[: len(second)]
    stable = sorted(name for name in rows[0] if all(a.get(name) == b.get(name) for a, b in zip(rows, second)))  # noqa: B905
    if not stable:
        return {}
    hashes = _joined([np.array([row.get(name, 0) for row in rows], np.uint64) for name in stable])
    counts = [4**power for power in range(2, 12) if 4**power <= len(rows)]
    digests = {f"{SAMPLE} {count} of {stable}": _total(hashes[:count]) for count in counts}
    return digests | ({f"{WHOLE} {stable}": _total(hashes)} if len(rows) == len(data) else {})


def _read(data: Loader, count: int, columns: Collection[str] | None, seconds: float) -> list[dict[str, int]]:
    """Hash each field of up to `count` rows, in an order that spreads a sample over the whole data set."""
    deadline = time.monotonic() + seconds
    size = len(data)
    rows = list[dict[str, int]]()
    while len(rows) < count and time.monotonic() < deadline:
        row = data[len(rows) * _STRIDE % size]
        if isinstance(row, Mapping):
            names = [name for name in row if columns is None or name in columns]
            rows.append({str(name): _hash(row[name]) for name in names})
        else:
            parts = row if isinstance(row, tuple) else [row]
            rows.append({str(place): _hash(part) for place, part in enumerate(parts)})
    return rows


def _hash(value: object) -> int:
    digest = hashlib.blake2b(digest_size=8)
    _feed(digest.update, value, depth=6)
    return int.from_bytes(digest.digest(), "little")


def _feed(update: Callable[[bytes], None], value: object, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, str | bytes):
        update(value if isinstance(value, bytes) else _without_folder(value).encode(errors="surrogatepass"))
    elif (numbers := _as_numbers(value)) is not None:
        update(numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64).tobytes())
    elif depth and isinstance(value, Mapping | list | tuple | np.ndarray):
        for part in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            _feed(update, part, depth - 1)
            update(b"\0")
    elif depth and hasattr(value, "__dataclass_fields__"):
        _feed(update, vars(value), depth - 1)


def _as_numbers(value: object) -> NDArray[Any] | None:
    is_list = isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], Real)
    if not (is_list or isinstance(value, Real) or hasattr(value, "__array_interface__")):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else None


def _without_folder(text: str) -> str:
    """A row that names a file is the same row when the files have been copied elsewhere."""
    return os.path.basename(text) if os.sep in text and len(text) < 1024 and os.path.isfile(text) else text


# Data sets of `datasets`. Their Arrow table is hashed as it is stored, without any transform that runs on reading.


def _of_table(table: Arrow, indices: NDArray[np.int64], columns: Collection[str] | None) -> Digests:
    names = [name for name in table.column_names if columns is None or name in columns] or table.column_names
    share = len(indices) / max(1, table.num_rows)
    sizes = {name: table[name].nbytes * share for name in sorted(names)}
    small = [name for name in sizes if sizes[name] <= _ARROW_BYTES / len(sizes)]
    digests = {f"stored {small}": _of_columns(table.select(small), indices)} if small else {}
    if large := [name for name in sizes if name not in small]:
        every = int(sum(sizes[name] for name in large) // (_ARROW_BYTES // 8)) + 1
        digests[f"one in {every} of {large}"] = _of_columns(table.select(large), indices[::every])
    return digests


def _of_columns(table: Arrow, indices: NDArray[np.int64]) -> str:
    """`indices` are sorted. Arrow's `take` would first join the whole table in memory, so it is given blocks."""
    hashes = []
    start = 0
    for block in table.to_batches(max(1, _ARROW_BLOCK_BYTES * table.num_rows // max(1, table.nbytes))):
        low, high = np.searchsorted(indices, [start, start + block.num_rows])
        if high > low:
            hashes.append(_joined([_of_array(each) for each in block.take(indices[low:high] - start).columns]))
        start += block.num_rows
    return _total(np.concatenate(hashes))


def _of_array(array: Arrow) -> Hashes:
    import pyarrow as pa

    array = getattr(array, "storage", array)
    kind = array.type
    if pa.types.is_struct(kind) and kind.num_fields:
        return _joined([_of_array(field) for field in array.flatten()])
    if hasattr(array, "value_lengths"):
        lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        ends = lengths.cumsum()
        places = (np.arange(ends[-1] if len(ends) else 0) - np.repeat(ends - lengths, lengths)).astype(np.uint64)
        sums = np.append(np.uint64(0), _mixed(_of_array(array.flatten()) + places * _ODD).cumsum(dtype=np.uint64))
        return sums[ends] - sums[ends - lengths]
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False).astype(np.float32).view(np.uint32).astype(np.uint64)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return array.cast(pa.int64(), safe=False).fill_null(-1).to_numpy().view(np.uint64)
    values = array.to_pylist()
    if values and isinstance(values[0], str) and _without_folder(values[0]) != values[0]:
        values = [os.path.basename(value or "") for value in values]
    return np.array([zlib.crc32(each if type(each) is bytes else str(each).encode()) for each in values], np.uint64)
