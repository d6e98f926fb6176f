"""Whether one set of values is really better than another, allowing for the luck of both the seeds and the rows.

Each side has a table of runs by validation rows, whose first run is the search's own. The test looks at the tables
after each fresh seed. Its level is divided by the number of other settings that were tried, since the winner is also
the luckiest of those. The levels come from simulation: see docs/performance.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hf_ddp_ext.tuner.budget import USUAL_SEEDS
from hf_ddp_ext.tuner.outcomes import Outcome, aligned, noise_between

_EARLY_LOOKS, _LAST_LOOK = 0.05, 0.04
"""The chance of a false "better" that all earlier looks share, and that of the last."""
_FAR = 20
"""A gain is far beyond the noise if it is this many times the spread of the winner's two runs, and 10% of their score.

More runs lie that close by chance much less often, so with k runs the factor is the root of degree k - 1.
"""


@dataclass
class Verdict:
    """How a candidate compares. `gain` is how much better it is, and `low` and `high` bound that, if they are known."""

    outcome: Literal["better", "no_difference", "worse"]
    sentence: str
    gain: float | None = None
    low: float | None = None
    high: float | None = None
    seeds: int = 0
    """How many fresh seeds each side has had."""


@dataclass
class Question:
    """What a verdict is about."""

    metric: str
    others: int = 1
    """How many other settings than the reference were tried."""
    most_seeds: int = USUAL_SEEDS
    row_count: int = 0
    subject: str = "The best values are"
    reference: str = "yours"
    advice: str = ", so keep your values"


def judge(
    candidate: Sequence[Outcome], reference: Sequence[Outcome], question: Question, is_last: bool = False
) -> Verdict | None:
    """Take equally many runs of each side. Return None if one more is needed, unless this look `is_last`."""
    seeds = len(candidate) - 1
    is_last = is_last or seeds >= question.most_seeds
    if seeds == 0:
        sentence = f"There was no room for a run on a fresh seed, so no difference has been shown{question.advice}."
        return Verdict("no_difference", sentence) if is_last else None
    if verdict := _by_divergence(candidate, reference, question):
        return verdict
    # Among runs that mostly end normally, one that diverged counts as the worst of those.
    worst = max((run for run in (*candidate, *reference) if run.score < math.inf), key=lambda run: run.score)
    reference = [run if run.score < math.inf else worst for run in reference]
    noise = _Noise(candidate, reference)
    gain = float(np.mean([run.score for run in reference]) - np.mean([run.score for run in candidate]))
    margin = noise.margin(_level(is_last, question.most_seeds) / max(1, question.others))
    verdict = Verdict("no_difference", "", gain, seeds=seeds)
    if margin:
        verdict = replace(verdict, low=gain - margin, high=gain + margin)
    if gain > margin or _is_far_ahead(candidate, reference):
        verdict.outcome = "better"
    elif -gain > margin or _is_far_ahead(reference, candidate):
        verdict.outcome = "worse"
    elif not is_last and abs(gain) > noise.standard_error:
        return None
    if verdict.outcome != "no_difference" and abs(gain) <= margin:  # the other side's runs have exploded
        verdict = replace(verdict, low=None, high=None)
    return replace(verdict, sentence=_in_words(verdict, question, noise))


def _level(is_last: bool, most_seeds: int) -> float:
    if most_seeds == 1:
        return _EARLY_LOOKS
    return _LAST_LOOK if is_last else _EARLY_LOOKS / (most_seeds - 1)


def _by_divergence(candidate: Sequence[Outcome], reference: Sequence[Outcome], question: Question) -> Verdict | None:
    runs = len(candidate)
    own, theirs = (sum(run.score == math.inf for run in side) for side in (candidate, reference))
    counts = f"{own} of their {runs} runs diverged, and {theirs} of {question.reference}"
    if own and theirs:
        return Verdict("no_difference", f"{question.subject} no safer: {counts}{question.advice}.", seeds=runs - 1)
    if own:
        return Verdict("worse", f"{question.subject} worse: {counts}{question.advice}.", seeds=runs - 1)
    return Verdict("better", f"{question.subject} better: {counts}.", seeds=runs - 1) if theirs == runs else None


def _is_far_ahead(one: Sequence[Outcome], other: Sequence[Outcome]) -> bool:
    """Tell whether the worst run of one side is far ahead of the other's best, however much those scatter."""
    worst = max(one, key=lambda run: run.score)
    best = min(other, key=lambda run: run.score)
    spread = worst.score - min(run.score for run in one)
    factor: float = _FAR ** (1 / (len(one) - 1))
    return best.score - worst.score > max(factor * spread, 0.1 * abs(worst.score), 3 * noise_between(best, worst))


class _Noise:
    """The standard errors of a gain: that of the seeds, and that of the validation rows."""

    def __init__(self, candidate: Sequence[Outcome], reference: Sequence[Outcome]) -> None:
        runs = [*candidate, *reference]
        self._runs = k = len(candidate)
        scale = max(abs(run.score) for run in runs) or 1.0  # the square of a score that has exploded would overflow
        means = np.array([run.score / scale for run in runs]).reshape(2, k)
        self.of_seeds = scale * math.sqrt(means.var(axis=1, ddof=1).sum() / k)
        self.of_rows = 0.0
        self.blocks = n = min(len(run.rows) for run in runs)
        if n < 2:
            return
        tables = aligned([run.rows for run in runs]).reshape(2, k, n) / scale
        gains = (tables[1] - tables[0]).mean(axis=0)
        residuals = tables - tables.mean(1, keepdims=True) - tables.mean(2, keepdims=True)
        residuals += tables.mean((1, 2), keepdims=True)
        # What varies with both the seed and the row is part of the seeds' noise already.
        both = np.square(residuals).sum() / ((k - 1) * (n - 1)) / (k * n)
        self.of_rows = scale * math.sqrt(max(0.0, gains.var(ddof=1) / n - both))
        if not gains.var() and not both:  # the next row might have been one on which the sides differ
            self.of_rows = scale * float(np.ptp(tables)) / n

    @property
    def standard_error(self) -> float:
        return math.hypot(self.of_rows, self.of_seeds)

    def margin(self, level: float) -> float:
        from scipy import stats

        self.rows_margin = float(stats.t.isf(level, self.blocks - 1)) * self.of_rows if self.blocks > 1 else 0.0
        return math.hypot(self.rows_margin, float(stats.t.isf(level, 2 * self._runs - 2)) * self.of_seeds)


def _in_words(verdict: Verdict, question: Question, noise: _Noise) -> str:
    gain = verdict.gain or 0.0
    runs = f"on {verdict.seeds + 1} seeds"
    if verdict.low is not None and verdict.high is not None:
        sign = -1 if verdict.outcome == "worse" else 1
        low, high = sorted((sign * verdict.low, sign * verdict.high))
        runs = f"90% interval {low:.3g} to {high:.3g}, {runs}"
    if verdict.outcome == "no_difference":
        sentence = f"There is no clear difference in {question.metric}{question.advice} (gain {gain:.3g}; {runs})."
    else:
        advice = question.advice if verdict.outcome == "worse" else ""
        amount = f"by {abs(gain):.3g} in {question.metric}"
        sentence = f"{question.subject} {verdict.outcome} than {question.reference} {amount} ({runs}){advice}."
    if noise.blocks < 2:
        return f"{sentence} This score has no rows, so the verdict holds for this data only."
    if verdict.outcome == "no_difference" and 0 < abs(gain) < noise.rows_margin and noise.of_rows > noise.of_seeds:
        needed = 2 * question.row_count * (noise.rows_margin / gain) ** 2
        rounded = float(f"{needed:.1g}")
        sentence += f" The {question.row_count} validation rows are too few to tell; about {rounded:,.0f} would do."
    return sentence
