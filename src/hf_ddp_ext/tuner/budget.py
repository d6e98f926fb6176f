"""How many trainings, and how much time, a command may still spend."""

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass

DEFAULT_TRAININGS = 12
FEWEST_TRAININGS = 6
USUAL_SEEDS = 3
_SEEDS_IF_WIDE = 5
_UNITS = (86400, 3600, 60, 1)
_CAUTION = 1.15
"""A training may take this much longer than the slowest so far."""


@dataclass
class Budget:
    """What a command may spend. All costs are in trainings with the user's own values."""

    trainings: float = math.inf
    deadline: float = math.inf
    """By `time.time()`."""
    has_final_run: bool = True
    most_seeds: int = 0
    """The most fresh seeds for each side of the verdict. With none there is no verdict."""
    seconds_each: float = 0.0
    """How long one training takes, once that is known."""

    @classmethod
    def until(cls, began: float, timeout: float | None) -> "Budget":
        """Return a budget of time alone, less what it takes to start and end the command."""
        return cls(deadline=began + timeout - min(0.05 * timeout, 15) if timeout else math.inf)

    @classmethod
    def for_tuning(
        cls, trainings: int | None, seeds: int | None, began: float, timeout: float | None, has_final_run: bool
    ) -> "Budget":
        """Return the budget of `tune`. A timeout with no number of trainings is there to be used."""
        budget = cls.until(began, timeout)
        budget.trainings = trainings or (math.inf if timeout else DEFAULT_TRAININGS)
        budget.has_final_run = has_final_run
        budget.most_seeds = seeds or (_SEEDS_IF_WIDE if budget.is_wide else USUAL_SEEDS)
        return budget

    @property
    def is_wide(self) -> bool:
        """Whether it is enough for other values than the rate."""
        return self.trainings > DEFAULT_TRAININGS

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def has_time_for(self, trainings: float) -> bool:
        return _CAUTION * trainings * self.seconds_each < self.seconds_left

    def ending(self, seeds: int, length: float = 1.0) -> float:
        """Return the cost of so many fresh seeds, and of the final run, for a winner of this length."""
        return min(seeds, self.most_seeds) * (1 + length) + self.has_final_run * length

    def allows(self, spent: float, more: float) -> bool:
        return spent + more <= self.trainings + 1e-9 and self.has_time_for(more)


def seconds_in(text: str) -> float:
    """Read a time such as 8h, 90m, 1h30m or 45s. A bare number counts seconds."""
    parts = re.fullmatch(
        r"(?:([\d.]+)d)?(?:([\d.]+)h)?(?:([\d.]+)m(?:in)?)?(?:([\d.e+]+)s?)?", text.replace(" ", "").lower()
    )
    numbers = parts.groups("0") if parts else ()
    with suppress(ValueError):
        seconds = sum(float(number) * unit for number, unit in zip(numbers, _UNITS, strict=True))
        if 0 < seconds < math.inf:
            return seconds
    raise ValueError(f"a time must be above 0, and written as 8h, 90m or 45s, and not as {text!r}")
