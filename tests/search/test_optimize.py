"""`optimize`, and `PruningCallback` inside it."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import optuna
import pytest
import torch
import torch.distributed as dist
from optuna import pruners, samplers

import toys
from hf_ddp_ext import PruningCallback, optimize
from toys import KEEPING_BEST, SGD, On, Regressor, close_to, points, trainer


def names(study):
    return [trial.state.name for trial in study.trials]


def test_it_needs_no_transformers():
    script = "import hf_ddp_ext, sys; hf_ddp_ext.optimize(lambda trial: 1, 1); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.long_cases("-4$|strict-1")
def test_folds_score_as_in_one_process_in_groups_of_any_size(ranks, each_backend, size):
    def body(rank, batch, size):
        def objective(trial):
            rate, losses = trial.suggest_categorical("rate", [0.01, 0.1, 0.3]), []
            for fold in range(2):
                settings = SGD | {"learning_rate": rate, "per_device_train_batch_size": batch, "max_steps": 3}
                trained = trainer(train=points(32)[fold::2], evaluation=points(32)[1 - fold :: 2], **settings)
                trained.train()
                losses.append(trained.evaluate()["eval_loss"])
            return sum(losses)

        study = optimize(objective, sampler=samplers.GridSampler({"rate": [0.01, 0.1, 0.3]}), ranks_per_trial=size)
        return [value for _, value in sorted((trial.params["rate"], trial.value) for trial in study.trials)]

    alone = ranks.agreed(lambda rank: body(rank, 8, 1), 1)
    assert len(set(alone)) == 3 and ranks.agreed(lambda rank: body(rank, 2, size), 4) == close_to(alone)


def test_a_plain_torch_objective_survives_one_ranks_failure(ranks, each_backend):
    def body(rank):
        def objective(trial):
            total = torch.tensor(trial.suggest_float("x", 0, 1), device="cuda" if each_backend == "nccl" else "cpu")
            if rank == trial.number:
                toys.fail([KeyError, optuna.TrialPruned, KeyError][rank]())
            dist.all_reduce(total)
            return total, -total

        study = optimize(objective, 4, direction=["minimize", "maximize"], catch=KeyError)
        return names(study), study.trials[3].values[0] / study.trials[3].params["x"]

    assert ranks.agreed(body, 3) == (["FAIL", "PRUNED", "FAIL", "COMPLETE"], close_to(3))


def test_the_objective_may_catch_what_a_trainer_raises_on_one_rank(ranks, each_backend):
    def body(rank):
        def objective(trial):
            try:
                trainer(callbacks=[toys.at_step(2, lambda: rank == 1 and toys.fail(KeyError()))]).train()
            except KeyError:
                return trainer().evaluate()["eval_loss"]

        return names(optimize(objective, 2))

    assert ranks.agreed(body, 3) == ["COMPLETE"] * 2
    assert not list(ranks.folder.rglob("hf_ddp_ext_report.json"))


def test_pruning_counts_epochs_alike_and_goes_on_across_trainers(ranks):
    def body(rank):
        def objective(trial):
            size, rate = [(8, 0.1), (2, 0), (4, 0.1)][trial.number]
            for _ in range(2):
                settings = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "eval_on_start": True}
                settings |= SGD | {"per_device_train_batch_size": size, "learning_rate": rate}
                trained = trainer(callbacks=[PruningCallback(trial, "loss")], train=points(32), **settings)
                trained.train()
            return trained.evaluate()["eval_loss"]

        study = optimize(objective, 3, pruner=pruners.MedianPruner(1))
        return names(study), [sorted(trial.intermediate_values) for trial in study.trials]

    assert ranks.agreed(body) == (["COMPLETE", "PRUNED", "COMPLETE"], [[2, 4, 6, 8], [2], [2, 4, 6, 8]])


def test_a_metric_that_is_never_logged_is_named_whatever_is_caught(ranks):
    def body(rank):
        def objective(trial):
            trainer(callbacks=[PruningCallback(trial, "eval_los")], **toys.EVALUATING).train()

        with pytest.raises(ValueError, match="Did you mean 'eval_loss'"):
            optimize(objective, 3, catch=Exception)

    ranks.run(body)


@pytest.mark.sampled
@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGKILL"])
def test_each_trainer_of_a_retried_trial_resumes_from_its_own_folder(ranks, stop):
    def body(rank, stops, storage):
        steps, args = [], toys.arguments(**KEEPING_BEST)  # shared by all trainers

        def objective(trial):
            args.learning_rate, losses = trial.suggest_float("rate", 0.01, 0.1), []
            for fold in range(2):

                def step(state, control, fold=fold):
                    steps.append((fold, state.global_step))
                    if stops and rank == 1 and steps[-1] == (1, 4 + (stop == "SIGKILL")):
                        os.kill(os.getpid(), getattr(signal, stop))

                callbacks = [PruningCallback(trial, "eval_loss"), On(step_end=step)]
                data = {"train_dataset": points(40, 100 * fold), "eval_dataset": points(9)}
                trained = toys.Trainer(Regressor(dropout=0.2), args, callbacks=callbacks, **data)
                trained.train()
                losses.append(trained.evaluate()["eval_loss"])
            return sum(losses)

        study = optimize(
            objective, max_trials=1, sampler=samplers.RandomSampler(0), storage=storage, load_if_exists=True
        )
        assert args.output_dir == "out"
        return study.best_value, study.best_trial.intermediate_values, steps

    assert all(ranks.launch(lambda rank: body(rank, True, "study.log")).codes)
    *resumed, steps = ranks.agreed(lambda rank: body(rank, False, "study.log"))
    assert steps == [(1, 5), (1, 6)]
    assert sorted(path.name for path in ranks.folder.glob("out/run-0/*/"))[-2:] == ["trainer-0", "trainer-1"]
    assert resumed == list(ranks.agreed(lambda rank: body(rank, False, None))[:2])


class Unreadable:
    """It can be pickled, but not read back."""

    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_value_crosses_ranks_or_raises_where_it_is_set(ranks):
    def body(rank):
        layers = [torch.nn.ReLU(), torch.nn.Tanh()]

        def objective(trial):
            for value in (Unreadable(), threading.Lock()):
                with pytest.raises(TypeError, match=r"set_user_attr.*cannot be sent"):
                    trial.set_user_attr("bad", value)
                with pytest.raises(TypeError, match="cannot be sent"):
                    trial.suggest_categorical("bad", [value])
            trial.set_user_attr("large", "x" * (9 << 20) * (trial.number == 0))
            return layers.index(trial.suggest_categorical("layer", layers))

        study = optimize(objective, 3)
        return names(study), len(study.trials[0].user_attrs["large"])

    assert ranks.agreed(body) == (["COMPLETE"] * 3, 9 << 20)


def test_one_process_takes_choices_that_cannot_be_pickled_and_searches_twice(ranks):
    def body(rank):
        functions = [lambda: 1.0, lambda: 2.0]
        return [names(optimize(lambda trial: trial.suggest_categorical("f", functions)(), 2)) for _ in range(2)]

    assert ranks.agreed(body, 1) == [["COMPLETE"] * 2] * 2


@pytest.mark.parametrize("given", ["url", "study"])
def test_sqlite_in_memory(ranks, given):
    def body(rank):
        url = "sqlite:///:memory:"
        options = {"storage": url} if given == "url" else {"study": optuna.create_study(storage=url)}
        return names(optimize(lambda trial: trial.suggest_int("x", 0, 9), 3, **options))

    assert ranks.agreed(body) == ["COMPLETE"] * 3


def test_an_objective_that_returns_no_number_fails_its_trial(ranks):
    def body(rank):
        study = optimize(lambda trial: [None, "text", float("nan"), 1.0][trial.number], 4)
        return [trial.user_attrs.get("failure", "")[:22] for trial in study.trials]

    assert ranks.agreed(body) == ["The objective was None", "The objective was 'tex", "The objective was nan,", ""]


def test_ranks_that_run_their_own_study_are_stopped_unless_they_agree(ranks):
    def body(rank):
        def objective(trial):
            trial.suggest_float("noise", 0, 1)
            return trainer().train().training_loss

        optuna.create_study(sampler=samplers.RandomSampler(0)).optimize(objective, 1)
        if rank == 0:  # as with TorchDistributedTrial, only one rank has a real trial
            optuna.create_study().optimize(objective, 1)
        else:
            trainer().train()
        with pytest.raises(ValueError, match=r"'noise'.*hf_ddp_ext\.optimize"):
            optuna.create_study(sampler=samplers.RandomSampler(rank)).optimize(objective, 1)

    ranks.run(body, 3)


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "way"), [(1, "sleep"), (3, "sleep"), (3, "train"), (3, "collective")])
def test_a_trial_that_runs_too_long_fails_and_the_search_goes_on(ranks, count, way):
    def body(rank):
        def objective(trial):
            if trial.number == 0 and way == "train":
                trainer(max_steps=10**9).train()
            elif trial.number == 0 and way == "collective":
                dist.recv(torch.zeros(1), (rank + 1) % count)
            elif trial.number == 0:
                time.sleep(600)
            return trial.number

        study = optimize(objective, 2, trial_timeout=3)
        return names(study), study.trials[0].user_attrs["failure"]

    assert ranks.agreed(body, count) == (["FAIL", "COMPLETE"], "Trial 0 was still running after trial_timeout=3 s.")


@pytest.mark.skipif(sys.platform != "linux", reason="blocks a signal")
def test_ranks_that_cannot_be_freed_end_the_job_and_the_restart_goes_on(ranks):
    def body(rank):
        from hf_ddp_ext.search.coordinator import running_trial

        running_trial.FREEING_LIMIT_S = 3

        def objective(trial):
            if trial.number == 0:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                time.sleep(600)
            return 1

        return names(optimize(objective, max_trials=2, trial_timeout=1, storage="study.log", load_if_exists=True))

    outcome = ranks.launch(body)
    assert all(outcome.codes) and "could not be freed" in outcome.output
    assert ranks.agreed(body) == ["FAIL", "COMPLETE"]


def test_bad_options_are_refused_before_any_trial(ranks):
    def body(rank):
        for options, expected in (
            ({"timeout": "10"}, "number of seconds"),
            ({"trial_timeout": 0}, "above 0"),
            ({"pruner": "median"}, r"MedianPruner\(\)"),
            ({"sampler": samplers.TPESampler}, "an object such as"),
            ({"catch": "KeyError"}, "exception classes"),
            ({"n_trails": 3}, "Did you mean 'n_trials'"),
        ):
            with pytest.raises((ValueError, TypeError), match=expected):
                optimize(lambda trial: Path("ran").touch(), **options)

    ranks.run(body)
    assert not (ranks.folder / "ran").exists()


def test_a_storage_file_that_vanishes_is_named(ranks):
    def body(rank):
        def objective(trial):
            if rank == 0 and trial.number == 1:
                Path("study.log").unlink()
            return 1

        with pytest.raises(OSError, match=r"study\.log has vanished"):
            optimize(objective, 3, storage="study.log", catch=Exception)

    ranks.run(body)


def test_all_ranks_name_the_same_best_trial_in_a_tie(ranks):
    def objective(trial):
        time.sleep(1.0 if trial.number == 0 else 0)
        return 1.0

    def body(rank):
        study = optimize(objective, 2, ranks_per_trial=1)
        first, second = study.trials
        return second.datetime_complete < first.datetime_complete, study.best_trial.number

    assert ranks.agreed(body) == (True, 1)
