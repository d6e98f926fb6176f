"""From the command line's data options to tables, decided on all ranks together."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from common import tables
from common.tables import Column, DataError, Table

T = TypeVar("T")

# The Hub has moved these from the names that older commands use.
_MOVED = {"samsum": "knkarthick/samsum", "xsum": "EdinburghNLP/xsum", "cnn_dailymail": "abisee/cnn_dailymail"}


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)


def together(read: Callable[[], T]) -> T:
    """Run `read` on every rank. If it finds bad data on any, print that once and exit on all with code 2."""
    result: Any = None
    problem = None
    try:
        result = read()
    except DataError as error:
        problem = str(error)
    problems = [problem]
    if dist.is_initialized():
        problems *= dist.get_world_size()
        dist.all_gather_object(problems, problem)
    if not any(problems):
        return result
    if not dist.is_initialized() or dist.get_rank() == 0:
        rank = next(rank for rank, text in enumerate(problems) if text)
        print(f"error{'' if all(problems) else f' on rank {rank}'}: {problems[rank]}", file=sys.stderr, flush=True)
    if dist.is_initialized():
        dist.barrier()  # the launcher ends all ranks when one exits, and rank 0 must have spoken by then
    raise SystemExit(2)


def load_splits(name: str, config: str | None, **options: Any) -> Any:
    import datasets

    errors = []
    for candidate in filter(None, [name, _MOVED.get(name)]):
        try:
            return datasets.load_dataset(candidate, config, **options)
        except Exception as error:  # datasets raises many kinds, and all mean the same to the user
            errors.append(error)
    raise DataError(f"--dataset_name {name} cannot be loaded ({errors[0]}). Check the name, or pass --train_file.")


def channel_file(name: str) -> str | None:
    """The file in a SageMaker channel."""
    folder = os.environ.get(f"SM_CHANNEL_{name.upper()}")
    if not folder:
        return None
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    if len(files) != 1:
        raise DataError(f"The channel {name!r} holds {len(files)} files. Name one with --{name}_file.")
    return str(files[0])


def rows_of(source: Any, label: str, wanted: Sequence[Column], keep_empty: bool = False) -> list[tuple[str, ...]]:
    """The rows of a file or a datasets split. Those with an empty cell are counted, and left out unless kept."""
    try:
        table: Table = (
            tables.read(source, wanted) if isinstance(source, str | Path) else tables.from_dataset(source, wanted)
        )
    except DataError as error:
        raise DataError(f"{label} data, {error}") from None
    rows = list(zip(*table.columns, strict=True))
    whole = [row for row in rows if all(cell for cell, column in zip(row, wanted, strict=True) if column.required)]
    if len(whole) < len(rows):
        fate = "are kept, so that each row has its line of output" if keep_empty else "are left out"
        table.notes.append(f"{len(rows) - len(whole)} of {len(rows)} rows have an empty cell and {fate}")
    for note in table.notes:
        say(f"Note on the {label} data: {note}.")
    if not whole:
        flags = " and ".join(column.flag or column.names[0] for column in wanted)
        raise DataError(f"Every row of the {label} data has an empty cell. Check {flags}.")
    return rows if keep_empty else whole


def check_positive(options: Any, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value < 1:
            raise DataError(f"--{name} must be 1 or more, not {value}.")
