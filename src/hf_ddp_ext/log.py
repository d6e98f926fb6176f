"""The package's logger, and the wording that its messages share."""

import difflib
import logging
import sys
from collections.abc import Iterable, Sequence

from hf_ddp_ext import masking


class _UnlessConfigured(logging.Handler):
    """Writes to stderr for programs that never set up logging, and stays quiet for those that did."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            try:
                sys.stderr.write(f"[hf_ddp_ext] {record.getMessage()}\n")
            except Exception:  # as in logging's own handlers, a closed stderr must not fail the caller
                self.handleError(record)


def _mask_secrets(record: logging.LogRecord) -> bool:
    record.msg = masking.mask(record.getMessage())
    record.args = ()
    return True


logger = logging.getLogger("hf_ddp_ext")
logger.addFilter(_mask_secrets)
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)

waits = logger.getChild("waits")
"""Says what this process is waiting for. Where a script's output goes to a file, this also reaches the console."""
waits.addFilter(_mask_secrets)  # a logger does not inherit its parent's filters

_said: set[str] = set()


def say_once(message: str, level: int = logging.WARNING) -> None:
    if message not in _said:
        _said.add(message)
        logger.log(level, message)


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    """'rank 3', or 'ranks 0-2, 5'."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"{noun} {text}" if len(ordered) == 1 else f"{noun}s {text}"


def ranks_by_value(values: Iterable[tuple[int, str]]) -> dict[str, str]:
    """Group (rank, text) pairs: each distinct text, with the ranks that share it."""
    groups: dict[str, list[int]] = {}
    for rank, value in values:
        groups.setdefault(value, []).append(rank)
    return {value: name_ranks(ranks) for value, ranks in groups.items()}


def nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1, cutoff=0.3)
    return f" Did you mean {close[0]!r}?" if close else ""


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
