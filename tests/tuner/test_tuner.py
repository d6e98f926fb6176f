"""Which trial comes next, on made-up curves. No process is started."""

import math

import pytest

from hf_ddp_ext.tuner import knobs, ladder
from hf_ddp_ext.tuner.budget import seconds_in
from hf_ddp_ext.tuner.outcomes import Outcome, Point
from hf_ddp_ext.tuner.result import Result, SideResult
from hf_ddp_ext.tuner.tuner import Start, Tuner
from hf_ddp_ext.tuner.verdict import Verdict

UNTRAINED = Outcome(score=3.0, loss=3.0)


def loss_at(rate, best=1e-4):
    """It falls in proportion to a low rate, is lowest at `best`, and diverges at 20 times that."""
    return math.inf if rate > 20 * best else 3 - 2 * (2 * rate * best / (rate**2 + best**2))


def by_loss(values):
    loss = loss_at(values["lr"])
    return Outcome(values, "complete" if loss < math.inf else "diverged", loss, loss)


def search(start, train, untrained=UNTRAINED):
    tuner, outcomes = Tuner(start), []
    while (values := tuner.next_values(outcomes, untrained, lambda *costs: len(outcomes) < 20)) is not None:
        outcomes.append(train(values))
    return tuner.choice(outcomes, untrained), outcomes


@pytest.mark.parametrize("untrained", [UNTRAINED, None])
@pytest.mark.parametrize(("own", "most"), [(1e-6, 7), (1e-5, 6), (1e-4, 3), (1e-3, 6), (1e-2, 7)])
def test_the_best_rate_is_found_from_100_times_away(own, most, untrained):
    best, outcomes = search(Start({"lr": own}), by_loss, untrained)
    assert 0.5e-4 <= best.values["lr"] <= 2e-4
    assert len(outcomes) <= most


@pytest.mark.parametrize("own", [1e-7, 1e-2])
def test_a_rate_far_from_the_usual_one_jumps_there_at_once(own):
    _, outcomes = search(Start({"lr": own}, usual_rate=1e-4), by_loss)
    assert outcomes[1].values == {"lr": 1e-4}
    assert len(outcomes) <= 4


@pytest.mark.parametrize("at_chance", [lambda loss: -0.5, lambda loss: -0.5 if loss > 2.8 else -0.3])
def test_a_tie_or_a_dip_does_not_end_the_ladder_while_the_loss_improves(at_chance):
    def train(values):
        outcome = by_loss(values)
        outcome.score = -0.9 if outcome.loss < 1.5 else at_chance(outcome.loss)
        return outcome

    assert search(Start({"lr": 1e-6}), train, Outcome(score=-0.5, loss=3.0))[0].score == -0.9


def test_a_plateau_at_the_share_of_the_classes_does_not_end_it():
    def train(values):
        has_left = 1e-3 < values["lr"] < 1e-2
        loss = 0.3 if has_left else 0.5 + values["lr"]
        return Outcome(values, "complete", -0.7 if has_left else -0.47, loss)

    assert search(Start({"lr": 5e-5}), train, Outcome(score=-0.3, loss=0.7))[0].score == -0.7


def test_a_rate_that_fails_is_tried_twice_and_does_not_turn_the_ladder_round():
    train = lambda values: Outcome(values, "failed") if values["lr"] == 3e-6 else by_loss(values)  # noqa: E731
    best, outcomes = search(Start({"lr": 1e-6}), train)
    assert [each.state for each in outcomes].count("failed") == 2
    assert 0.5e-4 <= best.values["lr"] <= 2e-4


LEADER = Outcome(score=1.0, loss=1.0, curve=[Point(0.25, 2.0, 2.0), Point(0.5, 1.5, 1.5)])


@pytest.mark.parametrize(
    ("point", "is_higher", "leader", "is_cut"),
    [
        (Point(0.5, 2.3, 2.3), False, LEADER, True),
        (Point(0.5, 2.05, 2.05), False, LEADER, False),
        (Point(0.5, 2.3, 1.9), False, LEADER, False),
        (Point(0.5, 2.3, 2.3), True, LEADER, False),
        (Point(0.25, 9.0, 9.0), True, LEADER, True),
        (Point(1.0, 9.0, 9.0), False, LEADER, False),
        (Point(0.5, 9.0, 9.0), True, Outcome(score=3.0, loss=2.9), False),
    ],
    ids=["behind", "within the margin", "only the metric", "higher", "blown up", "last step", "leader at chance"],
)
def test_when_a_rate_is_cut(point, is_higher, leader, is_cut):
    assert ladder.is_hopeless(Outcome(curve=[point]), is_higher, leader, UNTRAINED) == is_cut


OTHERS = {"num_train_epochs": 3, "gradient_accumulation_steps": 1, "warmup_steps": 0, "weight_decay": 0.0}
OTHERS |= {"LoraConfig.r": 8, "LoraConfig.lora_alpha": 16, "LoraConfig.target_modules": "q,v"}


def test_other_values_come_in_order_and_only_a_gain_beyond_the_noise_is_kept():
    def train(values):
        outcome = by_loss(values)
        outcome.score -= 0.3 * ("rank" in values) + 0.00005 * len(values)
        return outcome

    best, outcomes = search(Start({"lr": 1e-4}, None, OTHERS, {"LoraConfig.r": "rank"}, steps=100), train)
    assert best.values == {"lr": 1e-4, "rank": 16, "LoraConfig.lora_alpha": 32}
    assert [list(each.values)[-1] for each in outcomes[3:]] == [
        *("num_train_epochs", "LoraConfig.target_modules", "LoraConfig.lora_alpha"),
        *("gradient_accumulation_steps", "warmup_steps", "weight_decay"),
    ]


@pytest.mark.parametrize(
    ("metric", "is_tried"), [("eval_loss", False), ("eval_rewards/margins", False), ("eval_rewards/accuracies", True)]
)
def test_beta_is_not_judged_by_a_score_that_it_scales(metric, is_tried):
    assert any("beta" in change for change in knobs.changes(OTHERS | {"beta": 0.1}, {}, 100, metric)) == is_tried


@pytest.mark.parametrize(
    ("text", "seconds"), [("8h", 28800), ("90m", 5400), ("45s", 45), ("1H 30M", 5400), ("2.5", 2.5)]
)
def test_a_time(text, seconds):
    assert seconds_in(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-1h", "soon", "1.2.3h", "inf"])
def test_what_is_no_time(text):
    with pytest.raises(ValueError, match="8h, 90m or 45s"):
        seconds_in(text)


def test_users_text_stays_text_in_the_report():
    text = "a|b `c` <img>\n# d"
    side = SideResult({"note": text}, [1.0, None], {"eval_<b>": 0.5})
    verdict = Verdict("better", "It is *better* in eval_[x](y), says @someone.")
    page = Result("eval_loss", "minimize", verdict, command="echo ```", sides={"best": side}).as_markdown()
    assert "| `note` | `` a\\|b `c` <img>\\n# d `` |" in page
    assert "\\*better\\*" in page
    assert "\\[x\\](y)" in page
    assert "@someone" not in page
    assert "````sh\necho ```\n````" in page
