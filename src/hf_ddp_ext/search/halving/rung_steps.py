"""At which steps a training is scored for the scheduler."""

import math
from typing import NamedTuple

from hf_ddp_ext.search.halving.promotion import FRACTIONS

VERSION = 4
"""A wave keeps the rules that it began with, so that its scores can be compared."""
_SNAP_RATIO = 1.5


class _Rules(NamedTuple):
    """What differs between the versions."""

    skipped: float
    """The rungs lie after the warm-up, or after this part of the training if the warm-up is longer.

    Early in a warm-up the highest rate leads, since it has yet to reach the size at which it does harm.
    """
    latest: tuple[int, ...] | None
    """Under early stopping, each rung comes within so many evaluations after the warm-up.

    Such a run ends soon after its best score, and a low rate that ends best is still far behind after four.
    """


_RULES = {2: _Rules(1, None), 3: _Rules(0, (4, 8, 16)), VERSION: _Rules(1 / 3, (8, 12, 16))}


class TrainingSchedule(NamedTuple):
    """What is known of a training before it begins."""

    total: int
    warmup: int
    evaluations: range
    stops_early: bool = False
    """`total` is then only a limit, often a generous one. The evaluations show better how long it is meant to be."""


def place_rungs(training: TrainingSchedule, always_snap: bool = False, version: int = VERSION) -> list[int]:
    """Return the step of each rung. A rung moves to one of the user's evaluations if one is near."""
    total, warmup, evaluations, stops_early = training
    rules = _RULES[version]
    start = min(warmup, int(rules.skipped * total), total - 1)
    steps = []
    for rung, fraction in enumerate(FRACTIONS):
        step = min(total - 1, start + math.ceil(fraction * (total - start)))
        if stops_early and evaluations and rules.latest:
            step = min(step, warmup + rules.latest[rung] * evaluations.step)
        before = step // evaluations.step * evaluations.step
        nearby = (before, before + evaluations.step, evaluations.start)
        ratios = {
            each: (max(each, step) - start) / max(1, min(each, step) - start)
            for each in nearby
            if each in evaluations and start < each < total
        }
        nearest = min(ratios, key=lambda each: (ratios[each], each), default=None)
        steps.append(nearest if nearest and (always_snap or ratios[nearest] <= _SNAP_RATIO) else step)
    return steps
