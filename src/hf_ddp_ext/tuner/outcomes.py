"""How a training has ended, in plain numbers. Lower is better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

Values = dict[str, float | str]
State = Literal["running", "complete", "cut", "diverged", "failed"]


class Point(NamedTuple):
    """An evaluation after a share of the training's steps."""

    share: float
    score: float
    loss: float | None


@dataclass
class Outcome:
    """One training, or the untrained model."""

    values: Values = field(default_factory=dict)
    state: State = "complete"
    score: float = math.inf
    loss: float | None = None
    rows: Sequence[float] = ()
    """The score of each validation row or block of rows, if the metric has such."""
    curve: Sequence[Point] = ()
    share: float = 1.0
    """How much of its training has run."""
    seconds: float = 0.0


def noise_between(one: Outcome, other: Outcome) -> float:
    """Return the standard error of the difference of two scores over their rows, or 0 if they have none."""
    if len(one.rows) < 2 or len(other.rows) < 2:
        return 0.0
    first, second = aligned([one.rows, other.rows])
    scale = max(np.abs(first - second).max(), 1e-300)  # the square of a score that has exploded would overflow
    return float(scale * np.std((first - second) / scale, ddof=1) / math.sqrt(len(first)))


def aligned(runs: Sequence[Sequence[float]]) -> np.ndarray:
    """Return a table of runs by blocks. Two scripts may cut the same rows into different numbers of blocks."""
    blocks = min(map(len, runs))

    def regrouped(rows: Sequence[float]) -> np.ndarray:
        if len(rows) == blocks:
            return np.asarray(rows, float)
        sums = np.append(0, np.cumsum(rows)) * blocks / len(rows)
        return np.diff(np.interp(np.linspace(0, 1, blocks + 1), np.linspace(0, 1, len(sums)), sums))

    return np.array([regrouped(rows) for rows in runs])
