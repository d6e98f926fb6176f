"""Which learning rate to try next, and when to give one up.

The ladder chooses by the metric, but also steers by the loss, since F1 and accuracy tie or dip near chance while the
loss improves. Its margins are shares of the gain over the untrained model, or the noise of the validation rows.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from hf_ddp_ext.tuner.outcomes import Outcome, Point, noise_between

STEP = 3
_SAME = 1.7
"""Two rates that differ by less than this factor are not both tried."""
_RANGE = (1e-10, 1e3)
_FAR_BELOW, _FAR_ABOVE = 5, 10
"""A rate is far from the usual one at these factors. Short trainings of small models want higher rates."""
CLEAR_SHARE = 0.05
"""A difference is clear if it is this share of the gain over the untrained model."""
_CLEAR_SHARE_IF_HIGHER = 0.5
"""A higher rate often lags early and wins at the end, so it must be much further behind to be cut."""

Measure = Callable[[Outcome | Point], float | None]


class Rate(NamedTuple):
    """A rate to try. One that `extends` the ladder matters more than one that fills a gap in it."""

    value: float
    extends: bool


def next_rate(
    own: float, usual: float | None, tried: Mapping[float, Outcome], untrained: Outcome | None
) -> Rate | None:
    """Return None if the outcomes call for no other rate. A rate that is running or has failed steers nothing."""
    ended = {rate: tried[rate] for rate in sorted(tried) if tried[rate].state not in ("running", "failed")}
    is_far = usual is not None and not usual / _FAR_BELOW < own < usual * _FAR_ABOVE
    candidates = [Rate(usual, True)] if usual and is_far else []
    if any(each.state == "complete" for each in ended.values()):
        failed = [rate for rate, each in tried.items() if each.state == "failed"]
        candidates += [_past(failed, rate, ended) for rate in _around(own, usual, ended, untrained)]
    elif ended:
        candidates += [Rate(min(ended) / STEP**power, True) for power in (2, 4)]
    else:  # several groups begin side by side
        centre = usual if usual and is_far else own
        candidates += [Rate(centre * STEP**power, abs(power) == 1) for power in (1, -1, 2, -2)]
    for rate, extends in candidates:
        if is_new(rate, tried) and _RANGE[0] < rate < _RANGE[1]:
            return Rate(float(f"{rate:.2g}"), extends)
    return None


def is_new(rate: float, known: Collection[float]) -> bool:
    return rate > 0 and all(not 1 / _SAME < rate / other < _SAME for other in known)


def _past(failed: Collection[float], rate: Rate, ended: Collection[float]) -> Rate:
    """Return the rate, or the one beyond it if it has failed: a rate that cannot be run does not end the ladder."""
    if is_new(rate.value, failed) or not rate.extends:
        return rate
    return Rate(rate.value * (STEP if rate.value > max(ended) else 1 / STEP), True)


def best_of(outcomes: Collection[Outcome]) -> Outcome:
    """Return the complete one with the best score. The loss breaks a tie, and then the order."""
    return min((each for each in outcomes if each.state == "complete"), key=lambda each: (each.score, each.loss or 0))


def has_learnt(outcome: Outcome, untrained: Outcome | None) -> bool:
    """Tell whether its score is beyond the untrained model's by more than noise. Without that model's, say yes."""
    return untrained is None or untrained.score - outcome.score > noise_between(untrained, outcome)


def _around(own: float, usual: float | None, ended: dict[float, Outcome], untrained: Outcome | None) -> Iterator[Rate]:
    """Climb until a rate is clearly behind, descend while the lowest is the best, and then fill the gaps."""
    rates = list(ended)
    leader = best_of(ended.values())
    best = next(rate for rate in rates if ended[rate] is leader)
    behind = _clearly_behind(ended, leader, untrained)
    is_at_chance = not has_learnt(leader, untrained)
    if rates[-1] not in behind:
        is_below_usual = usual is None or rates[-1] < usual / _SAME
        is_far = is_at_chance or (is_below_usual and _gain_follows_rate(ended, untrained))
        yield Rate(rates[-1] * STEP ** (2 if is_far else 1), True)
    is_flat = len(rates) > 2 and behind.isdisjoint(rates[:3])  # as when all three are so high that they collapse
    if rates[0] == best or ((is_at_chance or is_flat) and rates[0] not in behind):
        is_far = is_at_chance or (best < own and all(each.state == "diverged" for each in list(ended.values())[2:]))
        yield Rate(rates[0] / STEP ** (2 if is_far and len(rates) > 2 else 1), not is_flat)
    higher = [rate for rate in rates if rate > best]
    if higher and not is_at_chance:
        yield Rate(best * STEP, False)
    if not is_at_chance and (not higher or higher[0] in behind):
        yield Rate(best / STEP, False)


def _steering(outcomes: Collection[Outcome]) -> Measure:
    has_losses = all(each.loss is not None for each in outcomes if each.state == "complete")
    return (lambda each: each.loss) if has_losses else (lambda each: each.score)


def _clearly_behind(ended: Mapping[float, Outcome], leader: Outcome, untrained: Outcome | None) -> set[float]:
    measure = _steering([*ended.values(), *([untrained] if untrained else [])])
    values = {rate: measure(each) or 0.0 for rate, each in ended.items() if each.state == "complete"}
    lowest = min(values, key=values.__getitem__)
    # Without the untrained model's score, that of the lowest rate is the nearest to it.
    start = (measure(untrained) or 0.0) if untrained else values[min(values)]
    margin = CLEAR_SHARE * max(0.0, start - values[lowest])
    behind = set(ended) - set(values)
    for rate, value in values.items():
        noise = noise_between(ended[rate], ended[lowest]) if value == ended[rate].score else 0.0
        if ended[rate] is not leader and value - values[lowest] > max(margin, noise):
            behind.add(rate)
    return behind


def _gain_follows_rate(ended: Mapping[float, Outcome], untrained: Outcome | None) -> bool:
    """Tell whether the gain still grows as the root of the rate or faster, as it does far below the best rate."""
    last_two = list(ended.items())[-2:]
    if untrained is None and len(ended) > 2 and next(iter(ended.values())).state == "complete":
        untrained = next(iter(ended.values()))
    if untrained is None or len(last_two) < 2 or any(each.state != "complete" for _, each in last_two):
        return False
    measure = _steering([untrained, *ended.values()])
    (lower, less), (higher, more) = (
        (rate, (measure(untrained) or 0) - (measure(each) or 0)) for rate, each in last_two
    )
    return more > less * math.sqrt(higher / lower)


def is_hopeless(trial: Outcome, is_higher: bool, leader: Outcome, untrained: Outcome | None) -> bool:
    """Tell whether a trial is behind where the leader was after half as many steps, in the metric and in the loss."""
    if untrained is None or not trial.curve or not has_learnt(leader, untrained):
        return False
    now = trial.curve[-1]
    if not 0.2 <= now.share <= 0.75:
        return False
    points = [Point(0, untrained.score, untrained.loss), *leader.curve, Point(1, leader.score, leader.loss)]
    since = max(point.share for point in points if point.share <= 0.6 * now.share)
    measures: list[Measure] = [lambda each: each.score]
    if all(point.loss is not None for point in [*points, now]):
        measures.append(lambda each: each.loss)
    share = _CLEAR_SHARE_IF_HIGHER if is_higher else CLEAR_SHARE
    for measure in measures:
        values = [measure(point) or 0.0 for point in points]
        bar = max(value for point, value in zip(points, values, strict=True) if point.share >= since)
        if (measure(now) or 0.0) <= bar + share * abs(values[0] - values[-1]):
            return False
    return True
