"""The scheduler's own rules, applied to recorded learning curves by a harness that calls `search`.

Only the recordings' evaluations can be reached, so each rung moves to one. A run that is scored by its best evaluation
stands for a trainer with `load_best_model_at_end` and an `EarlyStoppingCallback`, which needs that setting.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from hf_ddp_ext.search.halving import promotion
from hf_ddp_ext.search.halving.rung_steps import TrainingSchedule, place_rungs


class Run(Protocol):
    """One recorded training. Lower scores are better."""

    total: int
    warmup: int
    every: int
    keeps_best: bool
    step: int
    has_ended: bool
    scores: dict[int, float]
    final: float

    def train_to(self, step: int) -> float: ...


def rungs_of(run: Run) -> list[int]:
    training = TrainingSchedule(
        run.total, run.warmup, range(run.every, run.total, run.every), stops_early=run.keeps_best
    )
    return [*place_rungs(training, always_snap=True), run.total]


def advance(run: Run, curve: promotion.Curve) -> None:
    """Train to the next rung, and note the score as the coordinator does."""
    rungs = rungs_of(run)
    score = run.train_to(max(1, rungs[len(curve.scores)]))
    if run.has_ended and math.isfinite(run.final):
        curve.complete(run.final)
    elif math.isfinite(score):
        score = min(run.scores.values()) if run.keeps_best else score
        curve.scores += [score] * (sum(step <= run.step for step in rungs) - len(curve.scores))
    else:
        curve.scores.append(math.inf)
    curve.has_ended = run.has_ended or not math.isfinite(score)


def search(runs: Sequence[Run]) -> Run:
    curves = [promotion.Curve() for _ in runs]
    while due := promotion.tasks(curves, groups=1):
        for task in due:
            advance(runs[task.place], curves[task.place])
    return min((run for run in runs if run.has_ended), key=lambda run: run.final)
