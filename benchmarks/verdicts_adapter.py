"""The verdict's own rules, for a harness that calls `is_better` with settings whose `run()` gives each row's loss."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from hf_ddp_ext.tuner.outcomes import Outcome
from hf_ddp_ext.tuner.verdict import Question, judge


class Setting(Protocol):
    def run(self) -> np.ndarray: ...


def train(setting: Setting) -> Outcome:
    rows = setting.run()
    return Outcome(score=float(rows.mean()), rows=rows.tolist())


def is_better(baseline: Setting, others: Sequence[Setting]) -> bool:
    reference = [train(baseline)]
    first, winner = min(((train(each), each) for each in others), key=lambda pair: pair[0].score)
    candidate = [first]
    if first.score >= reference[0].score:
        return False
    question = Question("eval_loss", len(others), row_count=len(first.rows))
    while (verdict := judge(candidate, reference, question)) is None:
        candidate.append(train(winner))
        reference.append(train(baseline))
    return verdict.outcome == "better"
