"""What runs on fresh seeds prove. No process is started."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import EvalPrediction

from hf_ddp_ext.trials.scoring import evaluating
from hf_ddp_ext.tuner.outcomes import Outcome
from hf_ddp_ext.tuner.verdict import Question, judge


def verdict_on(reference, others, rows):
    """Each setting is a function that trains once. The best of `others` is judged, as after a search."""
    firsts = [run() for run in others]
    best = min(range(len(others)), key=lambda place: firsts[place].score)
    ours, theirs = [firsts[best]], [reference()]
    while not (found := judge(ours, theirs, Question("loss", len(others), row_count=rows))):
        ours.append(others[best]())
        theirs.append(reference())
    return found


def losses(draw, gain, rows=50):
    """A setting that is lucky on some rows, and whose runs vary in all rows together and in each."""
    means = draw.normal(10 - gain, 2, rows)

    def run():
        by_row = means + draw.normal(0, 0.2) + draw.normal(0, 1, rows)
        return Outcome(score=by_row.mean(), rows=by_row)

    return run


def f1_of(prediction):
    found, true = prediction.predictions, prediction.label_ids
    return {"f1": 2 * (found & true).sum() / max(1, found.sum() + true.sum())}


def classifier(draw, labels, skill):
    """Its mistakes follow the rows, its own view of them, and the seed."""
    view = skill * (2 * labels - 1) + draw.normal(0, 1, len(labels))
    trainer = SimpleNamespace(compute_metrics=f1_of, args=SimpleNamespace(device=None))

    def run():
        prediction = EvalPrediction(view + draw.normal(0, 0.5, len(labels)) > 0, labels)
        found = f1_of(prediction)
        evaluated = evaluating.Evaluated({"eval_f1": found["f1"]}, predictions=[(prediction, found)])
        return Outcome(
            score=-found["f1"], rows=[-row for row in evaluating.by_row(trainer, None, evaluated, "eval_f1")]
        )

    return run


@pytest.mark.parametrize(("gain", "lowest", "highest"), [(0, 0, 0.07), (1.6, 0.85, 1)])
def test_equal_losses_are_seldom_called_better_and_a_true_gain_is_found(gain, lowest, highest):
    draw = np.random.default_rng(0)
    found = [verdict_on(losses(draw, 0), [losses(draw, each) for each in (gain, 0, 0)], 50) for _ in range(500)]
    assert lowest <= np.mean([each.outcome == "better" for each in found]) <= highest


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("rows", "skill", "lowest", "highest"), [(60, 1, 0, 0.07), (400, 1, 0, 0.07), (400, 1.8, 0.85, 1)]
)
def test_the_same_holds_for_f1_on_imbalanced_rows(rows, skill, lowest, highest):
    draw, better = np.random.default_rng(0), []
    for _ in range(300):
        labels = draw.random(rows) < 0.2
        others = [classifier(draw, labels, each) for each in (skill, 1, 1)]
        better.append(verdict_on(classifier(draw, labels, 1), others, rows).outcome == "better")
    print(f"F1 on {rows} rows with skill {skill}: better in {np.mean(better):.1%}")
    assert lowest <= np.mean(better) <= highest


def runs(*scores):
    return [Outcome(score=score) for score in scores]


@pytest.mark.parametrize(
    ("candidate", "reference", "outcome"),
    [
        ([1.0, 1.1], [math.inf, math.inf], "better"),
        ([0.10, 0.11], [2.0, 1e30], "better"),
        ([1.0, math.inf], [2.0, 2.1], "worse"),
        ([2.0, 2.01], [1.0, 1.01], "worse"),
        ([1.0, 1.0], [1.0, 1.0], "no_difference"),
        ([1.0, 1.2], [1.2, 1.5], None),
    ],
)
def test_one_fresh_seed_settles_only_a_plain_case(candidate, reference, outcome):
    assert getattr(judge(runs(*candidate), runs(*reference), Question("loss")), "outcome", None) == outcome


def test_a_side_that_scatters_widely_but_is_always_far_behind_is_beaten():
    ours, theirs = ([Outcome(score=score) for score in side] for side in ([0.23, 0.19, 0.18], [0.65, 1.01, 0.6]))
    assert judge(ours, theirs, Question("loss", others=5), is_last=True).outcome == "better"


def test_one_row_of_32_is_no_proof_and_more_rows_are_asked_for():
    wrong = np.repeat([1.0, 0.0], [4, 28])
    fewer = np.repeat([1.0, 0.0], [3, 29])
    sides = [[Outcome(score=rows.mean(), rows=rows)] * 4 for rows in (fewer, wrong)]
    verdict = judge(*sides, Question("error", row_count=32))
    assert verdict.outcome == "no_difference"
    assert "32 validation rows are too few to tell; about 200 would do" in verdict.sentence


def test_an_interval_never_has_zero_width_and_a_score_without_rows_says_so():
    same = [Outcome(score=0.5, rows=[0.0, 1.0] * 8)] * 2
    verdict = judge(same, same, Question("error"))
    assert verdict.low < 0 < verdict.high
    verdict = judge(runs(1.0, 1.0), runs(1.01, 1.01), Question("error"))
    assert (verdict.low, verdict.high) == (None, None)
    assert "for this data only" in verdict.sentence


def test_a_metric_that_pairs_predictions_with_references_of_its_own_has_no_rows():
    truth = np.arange(60) % 3

    def compute_metrics(prediction):
        return {"accuracy": np.mean([one == other for one, other in zip(prediction.predictions, truth, strict=False)])}

    prediction = EvalPrediction(truth, truth)
    evaluated = evaluating.Evaluated({"eval_accuracy": 1.0}, predictions=[(prediction, {"accuracy": 1.0})])
    trainer = SimpleNamespace(compute_metrics=compute_metrics, args=SimpleNamespace(device=None))
    assert evaluating.by_row(trainer, None, evaluated, "eval_accuracy") == []
