"""Which trials of a wave train further. Pure functions of the scores, so the order in which they came cannot matter.

A wave is screened at three rungs, and the best go on from each. If the later scores show that a rung had ranked the
trials badly, more go on from that rung, and the wave is screened again. Lower scores are better throughout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

FRACTIONS = (1 / 8, 1 / 4, 1 / 2)
"""Where the rungs lie in the part of a training that follows the warm-up."""
RUNGS = len(FRACTIONS)
"""It is also the number of the last rung, which is the end of the training."""
SMALLEST_WAVE = 12
LARGEST_WAVE = 256
# A trial on n groups is taken to be n ** 0.7 times as fast as on one.
_SCALING = 0.7
# If a trial has made up a lag, one with this many times that lag may do so too.
_REACH = 4


@dataclass
class Curve:
    """One trial's score at each rung that it has reached."""

    scores: list[float] = field(default_factory=list)
    has_ended: bool = False
    """It has finished, failed or diverged, and will get no more scores."""
    is_incumbent: bool = False
    """It is the best trial of the earlier waves, and competes with the scores that it had."""

    def complete(self, value: float) -> None:
        """Add the final value. A trial that was stopped early keeps its last score at the rungs that it missed."""
        if self.scores:
            self.scores += [self.scores[-1]] * (RUNGS - len(self.scores)) + [value]


class Task(NamedTuple):
    """The trial at this place in the wave must train to its next rung, on so many groups."""

    place: int
    groups: int = 1


def wave_size(room: int | None, total: int | None, queued: int, groups: int, sampler_learns: bool) -> int:
    """Return the size of the next wave. `room` of the search's `total` trials are left to draw."""
    size = max(SMALLEST_WAVE, math.ceil((total or 0) / 4), groups, queued) if sampler_learns else LARGEST_WAVE
    if room is not None and room < 1.5 * size:
        size = room
    return min(size, max(LARGEST_WAVE, groups))


def first_widths(trials: int) -> list[int]:
    """Return how many trials go on from each rung, while the rungs have not been shown to rank badly."""
    return [max(fewest, math.ceil(trials / part)) for fewest, part in ((3, 4), (2, 8), (2, 16))]


def ranking(curves: Sequence[Curve], rung: int, places: Sequence[int] | None = None) -> list[int]:
    """Return the places of the trials that have a finite score at a rung, best first."""
    places = range(len(curves)) if places is None else places
    scored = [(curves[place].scores[rung], place) for place in places if len(curves[place].scores) > rung]
    return [place for score, place in sorted(scored) if math.isfinite(score)]


def likely_to_go_on(curves: Sequence[Curve], rung: int) -> list[int]:
    """Return the trials that have a fair chance of going on from a rung, best first."""
    width = first_widths(len(curves))[rung]
    if rung:
        return ranking(curves, rung)[: width + 1]  # one more may go on as a challenger
    # Most of those that lead early in a wave will be overtaken by trials that have yet to start.
    screened = sum(not _lacks(curve, 0) for curve in curves) / len(curves)
    return ranking(curves, 0)[: min(width, math.ceil(width * screened) + 1)]


def tasks(curves: Sequence[Curve], groups: int) -> list[Task]:
    """Return the work that can be done now, most promising first. There is none when the wave is settled."""
    widths = first_widths(sum(not curve.is_incumbent for curve in curves))
    sent: list[set[int]] = [set() for _ in range(RUNGS + 1)]
    lost: set[int] = set()
    while True:
        fields = [[place for place in range(len(curves)) if place not in lost]]
        narrow = len(curves)  # only its first segment shows whether a trial can be run on several groups
        for rung in range(RUNGS + 1):
            new = [place for place in fields[rung] if place not in sent[rung] and not curves[place].is_incumbent]
            now = [task for task in _spread(new, groups, narrow) if _lacks(curves[task.place], rung)]
            narrow = 0 if sent[0] or rung == RUNGS else _surely_narrow(curves, fields[rung], widths[rung], groups)
            if any(task.groups > 1 for task in now):
                return now  # a trial that ran ahead would hold one of the groups that these wait for
            if now:
                return now + _certain(curves, fields[rung], rung, narrow)
            if rung < RUNGS:
                fields.append(_promote(curves, fields[rung], rung, widths[rung]))
        for earlier, places in zip(sent, fields, strict=True):
            earlier.update(places)
        # A trial that was promoted on its merits, and then failed or diverged, gives its place to the next best.
        newly_lost = {
            place
            for rung, width in enumerate(widths)
            for place in ranking(curves, rung, fields[rung])[:width]
            if not ranking(curves, rung + 1, [place])
        }
        wider = [max(width, _width_needed(curves, fields, rung, width)) for rung, width in enumerate(widths)]
        if wider == widths and not newly_lost:
            return []
        widths = wider
        lost = lost | newly_lost


def _lacks(curve: Curve, rung: int) -> bool:
    return len(curve.scores) <= rung and not curve.has_ended


def _promote(curves: Sequence[Curve], places: Sequence[int], rung: int, width: int) -> list[int]:
    """Return the best `width` trials with all that tie, and a few that would show it if the rung ranks badly."""
    ranked = ranking(curves, rung, places)
    while width < len(ranked) and curves[ranked[width]].scores[rung] == curves[ranked[width - 1]].scores[rung]:
        width += 1
    best = ranked[:width]
    rest = ranked[width:]
    if not rest:
        return best
    if rung == 0:  # one score says nothing about pace, so the worst trial and a middling one go on
        return best + list(dict.fromkeys([rest[(len(rest) - 1) // 2], rest[-1]]))

    def projected(place: int) -> float:
        before, now = curves[place].scores[rung - 1 : rung + 1]
        return now + (now - before) * (1 - FRACTIONS[rung]) / (FRACTIONS[rung] - FRACTIONS[rung - 1])

    challenger = min(rest, key=projected)
    return [*best, challenger] if projected(challenger) < projected(best[0]) else best


def _width_needed(curves: Sequence[Curve], fields: Sequence[Sequence[int]], rung: int, width: int) -> int:
    """Return a width whose better half holds each trial that later led by more than noise.

    A trial that was only just behind at the rung says nothing for those that were far behind, so they stay out.
    """
    early = ranking(curves, rung, fields[rung])
    lags = [curves[place].scores[rung] - curves[early[0]].scores[rung] for place in early]
    needed = 0
    favourites = early[: math.ceil(width / 2)]
    for later in range(rung + 1, RUNGS + 1):
        ranked = ranking(curves, later, fields[later])
        if not ranked or ranked[0] in favourites:
            continue
        scores = [curves[place].scores[later] for place in ranked]
        favourite = next((score for place, score in zip(ranked, scores, strict=True) if place in favourites), math.inf)
        if favourite - scores[0] > min(0.05 * (scores[-1] - scores[0]), 0.02 * abs(scores[0])):
            index = early.index(ranked[0])
            within_reach = sum(lag <= _REACH * lags[index] for lag in lags)
            needed = max(needed, min(2 * index + 1, within_reach))
    return needed


def _surely_narrow(curves: Sequence[Curve], places: Sequence[int], width: int, groups: int) -> int:
    """Return how many of the trials that go on from a rung get one group each, whatever the scores there."""
    fewest = min(width, len(places)) - sum(curves[place].is_incumbent for place in places)
    return sum(task.groups == 1 for task in _spread(range(fewest), groups))


def _certain(curves: Sequence[Curve], places: Sequence[int], rung: int, count: int) -> list[Task]:
    """Return the trials that will be among the best `count` at a rung, whatever the missing scores turn out to be."""
    missing = sum(_lacks(curves[place], rung) for place in places)
    leaders = ranking(curves, rung, places)[: max(0, count - missing)]
    return [Task(place) for place in leaders if _lacks(curves[place], rung + 1)]


def _spread(places: Sequence[int], groups: int, narrow: int = 0) -> list[Task]:
    """Give each trial one group. After the first `narrow`, those of a last round that is not full get several."""
    rest = len(places) % groups
    wide = _groups_for(rest, groups)
    narrow = max(narrow, len(places) - rest)
    return [Task(place, 1 if index < narrow else wide) for index, place in enumerate(places)]


def _groups_for(trials: int, groups: int) -> int:
    """Only a divisor of the groups keeps the global batch as it is."""
    divisors = [count for count in range(1, groups + 1) if groups % count == 0]
    return min(divisors, key=lambda count: math.ceil(trials * count / groups) / float(count**_SCALING))
