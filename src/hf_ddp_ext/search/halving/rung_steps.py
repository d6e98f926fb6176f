"""At which steps a training is scored for the scheduler."""

import math
from typing import NamedTuple

from hf_ddp_ext.search.halving.promotion import FRACTIONS

VERSION = 3
"""A wave keeps the rules that it began with, so that its scores can be compared. Those of 2 skip the warm-up."""
_SNAP_RATIO = 1.5
_EVALUATIONS_IF_STOPPED_EARLY = 32


class Training(NamedTuple):
    """What is known of a training before it begins."""

    total: int
    warmup: int
    evaluations: range
    stops_early: bool = False
    """`total` is then only a limit, often a generous one. The evaluations show better how long it is meant to be."""


def place_rungs(training: Training, always_snap: bool = False, version: int = VERSION) -> list[int]:
    """Return the step of each rung. A rung moves to one of the user's evaluations if one is near."""
    total, warmup, evaluations, stops_early = training
    start = min(warmup, total - 1) if version < VERSION else 0
    steps = []
    for fraction in FRACTIONS:
        step = min(total - 1, start + math.ceil(fraction * (total - start)))
        if stops_early and evaluations and version == VERSION:
            step = min(step, warmup + math.ceil(fraction * _EVALUATIONS_IF_STOPPED_EARLY) * evaluations.step)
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
