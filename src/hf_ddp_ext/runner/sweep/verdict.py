"""Whether the winner is really better than the script's own values, by runs on fresh seeds.

The scores that chose the winner do not count, since the best of many is also the luckiest. Lower is better here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Literal

FEWEST_SEEDS = 2
_CONFIDENCE = 0.9
_EARLY_CONFIDENCE = 0.99
_FAR = 20
"""A gain is far beyond the noise if it is this many times the spread of the winner's runs, and 10% of their score."""


@dataclass
class Verdict:
    """`gain` is how much better the winner is, and `low` and `high` bound it. Each is None where it is not known."""

    outcome: Literal["better", "no_difference", "worse"]
    sentence: str
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: int = 0


def judge(winner: Sequence[float], baseline: Sequence[float], most_seeds: int, metric: str) -> Verdict | None:
    """Take equally many scores of each, with infinity for a run that diverged. Return None if more runs are needed."""
    seeds = len(winner)
    if seeds < FEWEST_SEEDS:
        return None
    runs = f"on {seeds} fresh seeds"
    if math.inf in winner:
        outcome: Literal["no_difference", "worse"] = "no_difference" if math.inf in baseline else "worse"
        return Verdict(outcome, f"The best trial's values diverged {runs}, so keep your values.", seeds=seeds)
    gap = min(baseline) - max(winner)
    if gap == math.inf:
        return Verdict("better", f"The best values are better: yours diverged {runs}, and they did not.", seeds=seeds)
    # Among runs that mostly end normally, one that diverged counts as the worst of those.
    worst = max(score for score in (*winner, *baseline) if score < math.inf)
    baseline = [min(score, worst) for score in baseline]
    gain = fmean(baseline) - fmean(winner)
    is_last = seeds >= most_seeds
    confidence = _CONFIDENCE if is_last or gain <= 0 else _EARLY_CONFIDENCE
    margin = _margin(winner, baseline, confidence)
    interval = f"{confidence:.0%} interval {gain - margin:.3g} to {gain + margin:.3g}, {runs}"
    numbers = (gain, gain - margin, gain + margin, seeds)
    if gain > margin and (is_last or margin > 0):
        return Verdict(
            "better", f"The best values are better than yours by {gain:.3g} in {metric} ({interval}).", *numbers
        )
    if gap > _FAR * (max(winner) - min(winner)) and gap > 0.1 * abs(fmean(winner)):
        sentence = f"The best values are better than yours by {gain:.3g} in {metric} (by at least {gap:.3g} {runs})."
        return Verdict("better", sentence, gain, gap, max(baseline) - min(winner), seeds)
    if gain < -margin:
        return Verdict(
            "worse",
            f"The best trial's values are worse than yours in {metric}, so keep yours (gain: {interval}).",
            *numbers,
        )
    if is_last or gain <= 0:
        return Verdict(
            "no_difference",
            f"There is no clear difference in {metric}, so keep your values (gain: {interval}).",
            *numbers,
        )
    return None


def _margin(one: Sequence[float], other: Sequence[float], confidence: float) -> float:
    """Return half the width of Student's interval for the difference of the means."""
    from scipy import stats

    scale = max(map(abs, (*one, *other))) or 1.0  # the square of a score that has exploded would overflow
    spread = sum(variance([score / scale for score in scores]) for scores in (one, other))
    return float(stats.t.ppf((1 + confidence) / 2, 2 * len(one) - 2) * math.sqrt(spread / len(one)) * scale)
