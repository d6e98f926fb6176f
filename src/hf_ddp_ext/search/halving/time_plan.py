"""Fitting the scheduler's work into `timeout`, so that the best trial is fully trained when the time is up."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from hf_ddp_ext.search.halving import promotion
from hf_ddp_ext.search.halving.promotion import FRACTIONS, RUNGS, Task
from hf_ddp_ext.search.halving.wave import Entry

_MARGIN = 1.25


class TimePlan:
    """Estimates from the pace of the trials so far. Without a deadline, or before any trial has shown it, all fits."""

    def __init__(self, deadline: float | None, groups: int, trainings_after: float = 0.0) -> None:
        """Time is left for `trainings_after` whole trainings, which the caller runs after the search."""
        self._trainings_after = trainings_after
        self._deadline = deadline
        self._groups = groups
        self._first_segments: list[float] = []
        self._rests: list[float] = []

    def learn(self, first_segment: float, rest: float) -> None:
        self._first_segments.append(first_segment)
        self._rests.append(rest)

    def _fits(self, seconds: float) -> bool:
        after = self._trainings_after * (fmean(self._first_segments) + fmean(self._rests)) if self._rests else 0.0
        return self._deadline is None or time.monotonic() + _MARGIN * (seconds + after) <= self._deadline

    def has_room_for(self, trials: int) -> bool:
        """Tell whether one more trial can be screened, and a wave of this many can then be settled."""
        if self._deadline is None or not self._rests:
            return True
        rounds = [math.ceil(min(trials, width + 1) / self._groups) for width in promotion.first_widths(trials)]
        rests = [fmean(self._rests) * (1 - fraction) / (1 - FRACTIONS[0]) for fraction in FRACTIONS]
        segments = [self._next_segment(rung, rest) for rung, rest in enumerate(rests)]
        return self._fits(
            fmean(self._first_segments) + sum(count * segment for count, segment in zip(rounds, segments, strict=True))
        )

    def _next_segment(self, rung: int, rest: float) -> float:
        if rung >= RUNGS - 1:
            return rest
        share = (FRACTIONS[rung + 1] - FRACTIONS[rung]) / (1 - FRACTIONS[rung])
        return min(rest, max(share * rest, fmean(self._first_segments or [0.0])))

    def must_hurry(self, entries: Sequence[Entry], entry: Entry) -> bool:
        """Tell whether this trial's next segment would leave the leading trial too little time to finish."""
        if self._deadline is None or not entry.curve.scores:
            return False
        rung = len(entry.curve.scores) - 1
        leaders = _leaders(entries)
        after = entries[leaders[0]].seconds_left if leaders and rung < RUNGS - 1 else 0.0
        return not self._fits(self._next_segment(rung, entry.seconds_left) + after)

    def last_tasks(self, entries: Sequence[Entry], has_result: bool) -> list[Task]:
        """Return the leading trials that can still finish. If the study has no result, the first one must."""
        leaders = _leaders(entries)[: self._groups]
        needed = [] if has_result else leaders[:1]
        return [Task(place) for place in leaders if place in needed or self._fits(entries[place].seconds_left)]


def _leaders(entries: Sequence[Entry]) -> list[int]:
    """Return the unfinished trials that are among the first two at the last rung that they reached, best first."""
    curves = [entry.curve for entry in entries]
    standings = []
    # A trial that has failed or diverged gives its place to the next best.
    sound = [place for place, curve in enumerate(curves) if not curve.has_ended or len(curve.scores) > RUNGS]
    for rung in range(RUNGS):
        for rank, place in enumerate(promotion.ranking(curves, rung, sound)[:2]):
            if len(curves[place].scores) == rung + 1 and not curves[place].has_ended:
                standings.append((rank, -rung, place))
    return [place for *_, place in sorted(standings)]
