"""The scheduler's decisions, on curves that are given."""

import math
import random
import time

import pytest

from hf_ddp_ext.search.halving.promotion import RUNGS, Curve, Task, likely_to_go_on, tasks, wave_size
from hf_ddp_ext.search.halving.rung_steps import TrainingSchedule, place_rungs
from hf_ddp_ext.search.halving.time_plan import TimePlan
from hf_ddp_ext.search.halving.wave import Entry


def play(truth, groups=1, seed=0):
    """Run the tasks one at a time, in a random order. A short row of `truth` is a trial that fails there."""
    order, curves, widths = random.Random(seed), [Curve() for _ in truth], {}
    while due := tasks(curves, groups):
        task = order.choice(due)
        curve, row = curves[task.place], truth[task.place]
        widths[task.place, len(curve.scores)] = task.groups
        curve.has_ended = len(curve.scores) == len(row)
        curve.scores += row[len(curve.scores) :][:1]
        curve.has_ended |= len(curve.scores) > RUNGS or math.inf in curve.scores
    return [len(curve.scores) for curve in curves], widths


def steady(count):
    return [[place + 10 / (rung + 1) for rung in range(RUNGS + 1)] for place in range(count)]


def test_few_trials_go_far_when_early_scores_are_right():
    reached, _ = play(steady(24))
    assert reached[:2] == [4, 4]
    assert [sum(count > rung for count in reached) for rung in range(4)] == [24, 8, 3, 2]


@pytest.mark.parametrize("groups", [1, 2, 3, 8])
def test_the_order_of_arrival_changes_no_decision_and_no_width(groups):
    for case in range(25):
        draw = random.Random(case)
        truth = [[draw.random() for _ in range(draw.choice([0, 2, 3, 4, 4, 4, 4]))] for _ in range(draw.randint(1, 30))]
        first, *others = (play(truth, groups, seed) for seed in range(4))
        assert all(other == first for other in others), case


def test_a_ranking_that_turns_over_is_screened_longer():
    truth = [[10 + place, 10 - place / 4, 9 - place / 3, 8 - place / 3] for place in range(24)]
    assert play(truth)[0][-1] == 4


@pytest.mark.parametrize(("lag", "rungs_of_the_third"), [(0.01, 3), (0.9, 4)])
def test_a_runner_up_that_wins_brings_back_only_trials_that_were_about_as_close(lag, rungs_of_the_third):
    truth = steady(24)
    truth[1][2:] = [truth[0][2] + lag, 0]
    assert play(truth)[0][:3] == [4, 4, rungs_of_the_third]


def test_a_slow_starter_that_gains_is_followed_to_the_end():
    assert play([*steady(11), [40, 24, 9, 0]])[0][-1] == 4


def test_leaders_that_diverge_or_fail_give_their_places_to_others():
    truth = steady(12)
    for row in truth[:3]:
        row[3] = math.inf
    truth[3].pop()
    assert play(truth)[0][4:6] == [4, 4]


def test_trials_that_tie_at_a_rung_all_go_on():
    truth = [[1, *row[1:]] for row in steady(12)]
    truth[5][1:] = [0, 0, 0]
    assert play(truth)[0][5] == 4


def test_leaders_that_stop_early_keep_their_places():
    curves = [Curve(row[:1]) for row in steady(12)]
    for curve in curves[:3]:
        curve.complete(0)
        curve.has_ended = True
    for place in (7, 11):
        curves[place].scores.append(99)
    assert tasks(curves, groups=1) == []


def test_when_time_is_short_the_next_best_replaces_leaders_that_diverged():
    entries = [Entry(Curve(row[:1])) for row in steady(4)]
    for entry in entries[:2]:
        entry.curve = Curve([*entry.curve.scores, math.inf], has_ended=True)
    assert TimePlan(deadline=0, groups=1).last_tasks(entries, has_result=False) == [Task(2)]


def test_time_is_left_for_the_trainings_that_follow_the_search():
    plans = [TimePlan(time.monotonic() + 1000, groups=1, trainings_after=after) for after in (0, 8)]
    for plan in plans:
        plan.learn(first_segment=10, rest=90)
    assert [plan.has_room_for(1) for plan in plans] == [True, False]


def test_the_last_trials_share_the_free_groups():
    _, widths = play(steady(24), groups=8)
    assert (widths[0, 0], widths[0, 1], widths[0, 2], widths[0, 3]) == (1, 1, 2, 4)


def test_a_sure_leader_runs_ahead_unless_it_would_hold_up_a_trial_on_several_groups():
    def due(groups):
        curves = [Curve(row[:1]) for row in steady(20)]
        promoted = [task.place for task in tasks(curves, groups)]
        for place in promoted[:-1]:
            curves[place].scores.append(place)
        return tasks(curves, groups)

    assert due(groups=1) == [Task(19), Task(0), Task(1)]
    assert due(groups=2) == [Task(19, groups=2)]


def test_an_earlier_winner_takes_a_place_and_needs_no_training():
    curves = [Curve([1.0, 1.0, 1.0]), Curve([2.0, 2.0, 2.0]), Curve([0.0] * 4, has_ended=True, is_incumbent=True)]
    assert tasks(curves, groups=2) == [Task(0, groups=2)]


@pytest.mark.parametrize(("screened", "diverged", "kept"), [(1, 0, 1), (4, 0, 2), (12, 0, 4), (24, 0, 6), (12, 12, 6)])
def test_more_states_are_worth_saving_as_more_of_a_wave_is_screened(screened, diverged, kept):
    curves = [Curve([place]) for place in range(screened)] + [Curve([math.inf], has_ended=True)] * diverged
    assert likely_to_go_on(curves + [Curve()] * (24 - len(curves)), 0) == list(range(kept))


def test_wave_sizes():
    assert wave_size(room=40, total=40, queued=0, groups=2, sampler_learns=True) == 12
    assert wave_size(room=16, total=40, queued=0, groups=2, sampler_learns=True) == 16
    assert wave_size(room=40, total=40, queued=40, groups=2, sampler_learns=True) == 40
    assert wave_size(room=None, total=None, queued=0, groups=2, sampler_learns=False) == 256


@pytest.mark.parametrize(
    ("total", "warmup", "evaluations", "steps"),
    [
        (80, 0, range(0), [10, 20, 40]),
        (24, 0, range(4, 24, 4), [4, 8, 12]),
        (100, 20, range(10, 100, 10), [30, 40, 60]),
        (96, 48, range(0), [40, 48, 64]),
        (90, 0, range(30, 90, 30), [12, 30, 60]),
        (10, 50, range(0), [4, 5, 7]),
        (1, 0, range(0), [0, 0, 0]),
    ],
)
def test_rungs_lie_after_a_short_warm_up_and_move_to_near_evaluations(total, warmup, evaluations, steps):
    assert place_rungs(TrainingSchedule(total, warmup, evaluations)) == steps


def test_under_early_stopping_rungs_count_evaluations_unless_the_limit_is_nearer():
    assert place_rungs(TrainingSchedule(10_000, 100, range(50, 10_000, 50), stops_early=True)) == [500, 700, 900]
    assert place_rungs(TrainingSchedule(80, 0, range(10, 80, 10), stops_early=True)) == [10, 20, 40]


@pytest.mark.parametrize(("version", "steps"), [(2, [480, 550, 700]), (3, [130, 250, 500])])
def test_a_wave_of_an_earlier_version_keeps_its_rungs(version, steps):
    assert place_rungs(TrainingSchedule(1000, 400, range(10, 1000, 10), stops_early=True), version=version) == steps


def test_a_wave_of_version_3_keeps_its_rungs_under_early_stopping():
    assert place_rungs(TrainingSchedule(10_000, 100, range(50, 10_000, 50), stops_early=True), version=3) == [
        300,
        500,
        900,
    ]
