"""The rules of `hf-ddp tune`: which rate comes next, and what the fresh seeds prove. No process is started."""

import math
import random

import pytest
from hf_ddp_ext.runner.sweep.verdict import judge
from hf_ddp_ext.runner.tune import knobs, ladder

from hf_ddp_ext.runner.task import Findings
from hf_ddp_ext.search.metric import Metric


def share_called_better(gain, most_seeds, searches=1000):
    """The scores that chose the winner are not used, so it is as good as its setting is, however many were tried."""
    draw, better = random.Random(0), 0
    for _ in range(searches):
        winner, baseline, verdict = [], [], None
        while verdict is None:
            winner.append(draw.gauss(10 - gain, 1))
            baseline.append(draw.gauss(10, 1))
            verdict = judge(winner, baseline, most_seeds, "loss")
        better += verdict.outcome == "better"
    return better / searches


@pytest.mark.parametrize(("most_seeds", "power"), [(2, 0.3), (3, 0.6), (5, 0.85)])
def test_equal_settings_are_seldom_called_better_and_a_true_gain_is_found(most_seeds, power):
    false, found = share_called_better(0, most_seeds), share_called_better(2, most_seeds)
    print(f"At most {most_seeds} seeds: {false:.1%} false, and {found:.1%} found of gains of two standard deviations")
    assert false <= 0.1 and found >= power


@pytest.mark.parametrize(
    ("winner", "baseline", "outcome"),
    [
        ([1.0, 1.1], [math.inf, math.inf], "better"),
        ([0.10, 0.11], [2.0, 9.0], "better"),
        ([1.0, math.inf], [2.0, 2.1], "worse"),
        ([2.0, 2.01], [1.0, 1.01], "worse"),
        ([1.0, 1.0], [1.0, 1.0], "no_difference"),
        ([1.0, 1.2], [1.1, 1.4], None),
    ],
)
def test_two_seeds_settle_only_a_plain_case(winner, baseline, outcome):
    assert getattr(judge(winner, baseline, 5, "loss"), "outcome", None) == outcome


@pytest.mark.parametrize("own", [1e-6, 1e-5, 1e-4, 1e-3, 1e-2])
def test_the_ladder_finds_the_best_rate_from_100_times_away(own):
    def loss(rate):
        return math.inf if rate > 1e-3 else 1 + min(4, math.log10(rate / 1e-4) ** 2)

    scores = {own: loss(own)}
    while rate := ladder.next_rate(own, scores, []):
        scores[rate.value] = loss(rate.value)
    assert 0.5e-4 <= min(scores, key=scores.get) <= 2e-4 and len(scores) <= 7


def test_a_rate_is_given_up_only_when_it_is_far_behind():
    leader = {10: 2.0, 20: 1.5, 40: 1.0, 80: 0.8}
    assert ladder.is_hopeless({10: 2.3, 20: 2.2}, leader, 80)
    assert not ladder.is_hopeless({10: 2.3, 20: 1.9}, leader, 80) and not ladder.is_hopeless({10: 9.0}, leader, 80)


@pytest.mark.parametrize(
    ("metric", "is_tried"), [("eval_loss", False), ("eval_rewards/margins", False), ("eval_rewards/accuracies", True)]
)
def test_beta_is_not_judged_by_a_score_that_it_scales(metric, is_tried):
    findings = Findings(own={route: {} for route in knobs.routes.ORDER} | {knobs.routes.FIELD: {"beta": 0.1}})
    assert any("beta" in change for change in knobs.others(findings, Metric(metric), 100)) == is_tried
