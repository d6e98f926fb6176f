"""Which learning rate to try next, and when to give one up. Pure functions, in which lower scores are better."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

STEP = 3
_SAME = 1.7
"""Two rates that differ by less than this factor are not both tried."""
_FLAT = 0.01
_RANGE = (1e-10, 1e3)


class Rate(NamedTuple):
    """A rate to try. One that `extends` the ladder matters more than one that fills a gap in it."""

    value: float
    extends: bool


def next_rate(own: float, scores: Mapping[float, float], running: Collection[float]) -> Rate | None:
    """`scores` has infinity for a rate that was cut, or has diverged. Return None if they call for no other rate."""
    known = [*scores, *running]
    candidates = (
        _around(own, scores, known) if any(map(math.isfinite, scores.values())) else _without_score(own, scores)
    )
    for rate, extends in candidates:
        if is_new(rate, known) and _RANGE[0] < rate < _RANGE[1]:
            return Rate(float(f"{rate:.2g}"), extends)
    return None


def is_new(rate: float, known: Collection[float]) -> bool:
    return rate > 0 and all(not 1 / _SAME < rate / other < _SAME for other in known)


def _without_score(own: float, scores: Mapping[float, float]) -> list[Rate]:
    """Several groups begin side by side. If all that have ended have diverged, the way leads down."""
    if scores:
        return [Rate(min(scores) / STEP**power, True) for power in (2, 4)]
    return [Rate(own * STEP**power, abs(power) == 1) for power in (1, -1, 2, -2)]


def _around(own: float, scores: Mapping[float, float], known: Collection[float]) -> list[Rate]:
    """Once a direction has paid, the ladder grows by two steps at a time, and the gaps are filled afterwards."""
    best = min(scores, key=scores.__getitem__)
    if max(scores.values()) - scores[best] < _FLAT * abs(scores[best]):  # so low that nothing is learnt
        best = max(scores)
    ends = []
    if best >= max(known):
        ends.append(Rate(best * (STEP**2 if best > own else STEP), True))
    if best <= min(known):
        ends.append(Rate(best / (STEP**2 if best < own else STEP), True))
    return [*ends, Rate(best * STEP, False), Rate(best / STEP, False)]


def is_hopeless(curve: Mapping[int, float], leader: Mapping[int, float], last_step: int) -> bool:
    """Tell whether a trial is behind where the leader was after half as many steps, and ever after.

    A higher rate often lags early and wins at the end, so nothing is judged before a fifth of the training.
    """
    step = max(curve)
    earlier = [each for each in leader if each <= 0.6 * step]
    if step < last_step / 5 or not earlier:
        return False
    bar = max(score for each, score in leader.items() if each >= max(earlier))
    return curve[step] > bar + 2 * _FLAT * abs(bar)
