"""scheduler="halving" on real ranks."""

import math
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import torch.distributed as dist
from transformers import EarlyStoppingCallback

import hf_ddp_ext
import toys
from hf_ddp_ext import PruningCallback
from hf_ddp_ext.search.halving import scheduler, time_plan
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.search.study.storage import journal
from toys import On, Regressor, close_to, rate_space, searcher, study_of, weights

RATES = [0.002, 0.08, 0.0005, 0.03, 0.005, 0.001, 0.05, 0.01]
LONG = {"max_steps": 16, "warmup_steps": 2}


def queued(rates=RATES, **options):
    study = optuna.create_study(study_name="search", load_if_exists=True, **options)
    for rate in rates * (not study.trials):
        study.enqueue_trial({"learning_rate": rate})
    return study


def outcome(study):
    ended = [trial for trial in study.trials if not TrialRecord.of(trial).replaced]
    return {trial.params["learning_rate"]: (trial.state.name, trial.last_step) for trial in ended}


def scores(study):
    return {each.params["learning_rate"]: each.value for each in study.trials if each.state.name == "COMPLETE"}


def paused_states(folder="."):
    return sorted(str(path) for path in Path(folder, "out").rglob(".paused-*"))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "changes",
    [
        LONG,
        LONG | {"eval_strategy": "no", "logging_strategy": "steps", "logging_steps": 5},
        LONG | toys.KEEPING_BEST | {"save_total_limit": 1, "save_only_model": True},
        {"max_steps": -1, "num_train_epochs": 3, "eval_strategy": "epoch", "gradient_accumulation_steps": 2},
        {"max_steps": -1, "num_train_epochs": 8, "eval_steps": 5, "logging_strategy": "epoch", "eval_on_start": True},
    ],
    ids=["steps", "silent", "best", "epochs", "ends of epochs"],
)
@pytest.mark.long_cases("best|^epochs")
def test_a_paused_trial_ends_as_an_undisturbed_one(ranks, changes):
    def search(**options):
        ends, steps, events = {}, [], {}

        def note(state, control):
            logged = [(each["step"], round(each["loss"], 5)) for each in state.log_history if "loss" in each]
            rate = trainer.args.learning_rate
            ends[rate] = (weights(trainer.model), logged, state.best_global_step, events.get(rate))

        def listing(event):
            return lambda state, _: events.setdefault(trainer.args.learning_rate, []).append((event, state.global_step))

        spy = On(
            train_end=note,
            step_end=lambda state, _: steps.append((trainer.args.learning_rate, state.global_step)),
            epoch_end=listing("epoch"),
            **{"evaluate": listing("evaluation")} if changes.get("eval_on_start") else {},
        )
        trainer = searcher(lambda: Regressor(seed=None, dropout=0.3), callbacks=[spy], **changes)
        study = queued(pruner=optuna.pruners.NopPruner())
        trainer.hyperparameter_search(rate_space, n_trials=len(RATES), study=study, **options)
        return scores(study), ends, steps

    scheduled, plain = ranks.run(lambda rank: (search(scheduler="halving"), search()))[0]
    (complete, ends, steps), (expected, expected_ends, all_steps) = scheduled, plain
    assert 2 <= len(complete) < len(RATES)
    assert min(expected, key=expected.get) in complete
    for rate, score in complete.items():
        assert (score, ends[rate]) == (expected[rate], expected_ends[rate])
    assert len(set(steps)) == len(steps) < 0.75 * len(all_steps)
    assert not paused_states(ranks.folder)


def test_a_pause_makes_no_evaluation_that_callbacks_could_see(ranks):
    def body(rank):
        logged, ends = [], []
        spy = On(
            log=lambda state, _: logged.extend([state.global_step] * ("eval_loss" in state.log_history[-1])),
            train_end=lambda state, _: ends.append(state.global_step),
        )
        trainer = searcher(callbacks=[spy], **LONG | {"eval_strategy": "no"})
        trainer.hyperparameter_search(rate_space, n_trials=len(RATES), study=queued(), scheduler="halving")
        return logged, ends

    logged, ends = ranks.agreed(body)
    assert min(ends) < LONG["max_steps"]
    assert logged == [step for step in ends if step == LONG["max_steps"]] != []


def test_a_rung_needs_no_evaluation_of_the_users_to_get_a_callbacks_metric(ranks):
    class Doubling(toys.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_double"] = 2 * metrics["eval_loss"]

    def body(rank):
        trainer = searcher(callbacks=[Doubling()], max_steps=-1, num_train_epochs=1, eval_strategy="epoch")
        trainer.hyperparameter_search(
            rate_space, lambda metrics: metrics["eval_double"], len(RATES), study=queued(), scheduler="halving"
        )
        return set(toys.states(trainer))

    assert ranks.agreed(body) == {"COMPLETE", "PRUNED"}


def test_a_metric_that_is_an_array_survives_a_pause(ranks):
    def body(rank):
        logs = []
        spy = On(train_end=lambda state, _: logs.append(state.log_history[0]["eval_first"]))
        trainer = searcher(
            callbacks=[spy], options={"compute_metrics": lambda got: {"first": got.label_ids[:2]}}, **LONG
        )
        trainer.hyperparameter_search(
            rate_space, lambda metrics: metrics["eval_loss"], 4, study=queued(), scheduler="halving"
        )
        return [list(map(float, each)) for each in logs]

    logs = ranks.agreed(body, 1)
    assert len(logs) > 4
    assert all(each == close_to([row["labels"].item() for row in toys.points(2, 500)]) for each in logs)


@pytest.mark.filterwarnings("ignore:BruteForceSampler")
def test_a_brute_force_search_tries_each_point_once(ranks):
    def space(trial):
        rate = trial.suggest_categorical("learning_rate", RATES[:3])
        return {"learning_rate": rate, "warmup_steps": trial.suggest_int("warmup_steps", 0, 1)}

    def body(rank):
        trainer, sampler = searcher(max_steps=8), optuna.samplers.BruteForceSampler()
        trainer.hyperparameter_search(space, sampler=sampler, scheduler="halving", ranks_per_trial=1)
        return sorted(tuple(trial.params.values()) for trial in study_of(trainer).trials)

    assert ranks.agreed(body) == sorted((rate, warmup) for rate in RATES[:3] for warmup in (0, 1))


def objective_for(log=None, before=None, dropout=0.0, **changes):
    def objective(trial):
        rate = rate_space(trial)["learning_rate"]
        callbacks = [PruningCallback(trial, "loss"), *([before(rate)] if before else [])]
        settings = toys.EVALUATING | LONG | {"learning_rate": rate, "per_device_train_batch_size": 2} | changes
        trainer = toys.trainer(Regressor(dropout=dropout), callbacks=callbacks, **settings)
        if log is not None:
            log.append([rate, trainer.args.world_size, None])
        output = trainer.train()
        if log is not None:
            log[-1][2] = (weights(trainer.model), output.training_loss)
        return trainer.evaluate()["eval_loss"]

    return objective


def test_moved_and_widened_trials_end_with_the_weights_of_one_process(ranks):
    def body(rank):
        log = []
        study = hf_ddp_ext.optimize(
            objective_for(log), len(RATES), study=queued(), scheduler="halving", ranks_per_trial=1
        )
        return log, scores(study), len(study.trials), dist.get_world_size()

    def alone(rank, rates):
        log = []
        hf_ddp_ext.optimize(objective_for(log, per_device_train_batch_size=8), len(rates), study=queued(rates))
        return {rate: end for rate, _, end in log}

    results = ranks.run(body, 4)
    _, complete, count, size = results[0]
    expected = ranks.run(lambda rank: alone(rank, list(complete)), 1)[0]
    ends = [(rate, size, end) for log, *_ in results for rate, size, end in log if end]
    assert (count, size) == (len(RATES), 4)
    assert {rate for rate, _, _ in ends} == set(complete)
    assert max(size for _, size, _ in ends) > 1
    for rate, _, (got, loss) in ends:
        assert got == close_to(expected[rate][0])
        assert loss == close_to(expected[rate][1])


@pytest.mark.slow
def test_decisions_and_sampled_values_do_not_depend_on_who_is_slow(ranks):
    def body(rank, slow):
        delay = On(train_begin=lambda *_: time.sleep(0.1 * (rank == slow)))
        sampler = optuna.samplers.TPESampler(seed=1, n_startup_trials=4)
        objective = objective_for(before=lambda rate: delay, max_steps=8)
        study = hf_ddp_ext.optimize(objective, 24, sampler=sampler, scheduler="halving", ranks_per_trial=1)
        waves = [TrialRecord.of(trial).scheduled["wave"] for trial in study.trials]
        first_wave_ended = max(trial.datetime_complete for trial in study.trials[:12])
        assert len(set(waves[:12])) == len(set(waves[12:])) == 1
        assert first_wave_ended <= study.trials[12].datetime_start
        return [(trial.params, trial.state.name, trial.last_step) for trial in study.trials]

    assert ranks.agreed(lambda rank: body(rank, 0), 3) == ranks.agreed(lambda rank: body(rank, 2), 3)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.long_cases("15")
def test_a_search_that_is_killed_with_paused_trials_goes_on(ranks, how):
    def body(rank, dies=False, storage="study.log"):
        def before(rate):
            is_last = dies and rate == RATES[-1] and rank == 1
            return toys.at_step(2, lambda: is_last and (toys.fire(), os.kill(os.getpid(), how)))

        if rank == 0:
            queued(storage=journal(Path(storage)))
        options = {"storage": storage, "load_if_exists": True, "max_trials": len(RATES), "scheduler": "halving"}
        study = hf_ddp_ext.optimize(objective_for(before=before, dropout=0.3), **options)
        deaths = [TrialRecord.of(trial).deaths for trial in study.trials]
        return outcome(study), scores(study), len(study.trials), deaths[: len(RATES) - 1]

    ranks.launch(lambda rank: body(rank, dies=True))
    assert toys.fired_at(ranks.folder)
    stored = optuna.load_study(study_name="search", storage=journal(ranks.folder / "study.log"))
    assert sum(trial.state.name == "RUNNING" and TrialRecord.of(trial).paused for trial in stored.trials) >= 5
    resumed, unbroken = ranks.agreed(body), ranks.agreed(lambda rank: body(rank, storage="other.log"))
    assert resumed[:2] == unbroken[:2]
    assert resumed[2:] == (len(RATES) + 1, [0] * (len(RATES) - 1))


def test_a_retry_whose_place_was_taken_by_a_queued_trial_joins_a_new_wave(ranks):
    def body(rank, dies):
        def before(rate):
            return toys.at_step(2, lambda: dies and (toys.fire(), os.kill(os.getpid(), signal.SIGKILL)))

        study = queued(RATES[:1], storage=journal(Path("study.log")))
        if not dies:
            study.enqueue_trial({"learning_rate": RATES[1]})
        options = {"n_trials": 1 if dies else 2, "study": study, "scheduler": "halving"}
        return scores(hf_ddp_ext.optimize(objective_for(before=before), **options))

    ranks.launch(lambda rank: body(rank, True), 1)
    assert toys.fired_at(ranks.folder)
    assert set(ranks.agreed(lambda rank: body(rank, False), 1)) == set(RATES[:2])


def test_paused_states_are_bounded_and_a_trial_without_one_is_trained_again(ranks):
    def body(rank, small):
        scheduler.SMALL_STATES_BYTES, scheduler.MOST_KEPT_AT_A_RUNG, counts = small, 2, []
        count = On(train_begin=lambda *_: counts.append(sum(path.endswith("-0") for path in paused_states())))
        objective = objective_for(before=lambda rate: count, dropout=0.3)
        # In this order most trials beat the ones before them, whose states must then go.
        study = hf_ddp_ext.optimize(objective, len(RATES), study=queued(sorted(RATES)), scheduler="halving")
        return outcome(study), scores(study), max(counts)

    bounded, roomy = (ranks.agreed(lambda rank, small=small: body(rank, small), 1) for small in (0, 1 << 30))
    assert bounded[:2] == roomy[:2]
    assert bounded[2] <= 3 < roomy[2]


def test_a_trial_stops_as_soon_as_one_ranks_loss_is_not_finite(ranks):
    def body(rank):
        last = {}

        def poison(hidden, row):
            if trainer.args.learning_rate == 0.08 and trainer.state.global_step == 9 and rank == 2:
                toys.fire()
                hidden.data.fill_(math.nan)

        spy = On(step_end=lambda state, _: last.update({trainer.args.learning_rate: state.global_step}))
        trainer = searcher(lambda: Regressor(spy=poison), callbacks=[spy], max_steps=40, eval_steps=20)
        trainer.hyperparameter_search(rate_space, n_trials=2, study=queued([0.08, 0.01]), scheduler="halving")
        return last, toys.states(trainer)

    assert ranks.agreed(body, 3) == ({0.08: 10, 0.01: 40}, ["PRUNED", "COMPLETE"])
    assert toys.fired_at(ranks.folder)


def test_the_leader_is_trained_to_the_end_when_time_runs_out(ranks):
    def body(rank):
        skipped = []
        time_plan.time = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))

        def before(rate):
            return toys.at_step(1, lambda: skipped.append(3600 * (rate == RATES[2])))

        study = hf_ddp_ext.optimize(objective_for(before=before), study=queued(), scheduler="halving", timeout=3600)
        return [trial.state.name for trial in study.trials]

    assert ranks.agreed(body, 1) == ["PRUNED", "COMPLETE", "PRUNED", *["WAITING"] * 5]


def test_the_arguments_own_values_are_the_first_trial(ranks):
    def space(trial):
        return {
            "learning_rate": trial.suggest_float("lr", 1e-4, 0.3, log=True),
            "per_device_train_batch_size": trial.suggest_categorical("per_device_train_batch_size", [2, 4, 8]),
            "weight_decay": trial.suggest_float("weight_decay", 0.1, 0.2),
            "warmup_steps": 2 * trial.suggest_int("warmup_steps", 0, 1),
        }

    def body(rank):
        trainer, found = searcher(), []
        for study in (optuna.create_study(), queued([0.01])):
            trainer.hyperparameter_search(space, n_trials=1, study=study, scheduler="halving")
            found.append([trial.system_attrs["fixed_params"] for trial in study.trials])
        return found

    own, theirs = ranks.agreed(body, 1)
    assert own[0].items() >= {"lr": toys.LR, "per_device_train_batch_size": 4}.items()
    assert "weight_decay" not in own[0]
    assert theirs == [{"learning_rate": 0.01}]


def test_early_stopping_counts_on_across_a_pause_and_a_grid_is_one_wave(ranks):
    def body(rank, **options):
        settings = toys.KEEPING_BEST | {"max_steps": 32, "metric_for_best_model": "loss"}
        trainer = searcher(callbacks=[EarlyStoppingCallback(5, early_stopping_threshold=10)], **settings)
        grid = optuna.samplers.GridSampler({"learning_rate": RATES[:5]}, seed=0)
        trainer.hyperparameter_search(rate_space, sampler=grid, ranks_per_trial=1, **options)
        study = study_of(trainer)
        return len(study.trials), scores(study), outcome(study)[study.best_params["learning_rate"]]

    count, complete, best = ranks.agreed(lambda rank: body(rank, scheduler="halving"))
    _, expected, _ = ranks.agreed(lambda rank: body(rank, pruner=optuna.pruners.NopPruner()))
    assert (count, best) == (5, ("COMPLETE", 12))
    assert complete == close_to({rate: expected[rate] for rate in complete})


def test_what_the_scheduler_cannot_do_is_refused(ranks):
    def two_trainers(trial):
        return objective_for()(trial) + objective_for()(trial)

    def body(rank):
        for options, words in (
            ({"scheduler": "asha"}, "must be 'halving'"),
            ({"scheduler": "halving", "pruner": optuna.pruners.MedianPruner()}, "Leave out pruner"),
            ({"scheduler": "halving", "directions": ["minimize", "maximize"]}, "one objective"),
            ({"scheduler": "halving", "catch": Exception}, "only one training"),
        ):
            with pytest.raises(ValueError, match=words):
                hf_ddp_ext.optimize(two_trainers, 1, **options)
        return True

    assert ranks.agreed(body)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["exception", "death"])
def test_a_fault_in_a_widened_trial_costs_only_that_trial(ranks, fault):
    def body(rank, fault):
        def strike(state, control):
            if fault and rank == 1 and dist.get_world_size() > 1 and not Path("fired").exists():
                toys.fire()
                os.kill(os.getpid(), signal.SIGKILL) if fault == "death" else toys.fail(KeyError("injected"))

        if rank == 0:
            queued(RATES[:5], storage=journal(Path("study.log")))
        options = {"storage": "study.log", "load_if_exists": True, "max_trials": 5, "catch": KeyError}
        objective = objective_for(before=lambda rate: On(step_end=strike))
        study = hf_ddp_ext.optimize(objective, scheduler="halving", ranks_per_trial=1, **options)
        return [state for state, _ in outcome(study).values()]

    if fault == "death":
        assert all(ranks.launch(lambda rank: body(rank, fault), 3).codes)
    states = ranks.agreed(lambda rank: body(rank, fault), 3)
    assert toys.fired_at(ranks.folder)
    assert (len(states), states.count("FAIL"), states.count("RUNNING")) == (5, fault == "exception", 0)
    assert states.count("COMPLETE") >= 2
    assert not paused_states(ranks.folder)
