"""What a trial does for its trainer, from one table over both ways into a search."""

import gc
import os
import signal
import weakref
from pathlib import Path

import optuna
import pytest
import torch
from transformers import EarlyStoppingCallback

import toys
from hf_ddp_ext import PruningCallback, optimize
from toys import EVALUATING, On, Regressor, close_to

SGD = toys.SGD | {"data_seed": 1}
RATES = [0.2, 0.001, 0.05]


def space(trial):
    return {"learning_rate": trial.suggest_categorical("learning_rate", RATES)}


def by_hyperparameter_search(settings, **options):
    trainer = toys.searcher(lambda: Regressor(), **SGD | settings)
    trainer.hyperparameter_search(space, None, 3, sampler=optuna.samplers.BruteForceSampler(0), **options)
    return toys.study_of(trainer)


def by_optimize(settings, **options):
    def objective(trial):
        callbacks = [*settings.get("callbacks", ()), PruningCallback(trial, "loss")]
        trainer = toys.trainer(**EVALUATING | SGD | settings | space(trial) | {"callbacks": callbacks})
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    return optimize(objective, 3, sampler=optuna.samplers.BruteForceSampler(0), **options)


@pytest.fixture(params=[by_hyperparameter_search, by_optimize], ids=lambda way: way.__name__)
def search(request):
    return request.param


def scores(study):
    return {trial.params["learning_rate"]: trial.value for trial in study.trials if trial.value is not None}


def alone(ranks, batch):
    def body(rank):
        trainers = {
            rate: toys.trainer(stock=True, learning_rate=rate, per_device_train_batch_size=batch, **SGD)
            for rate in RATES
        }
        for each in trainers.values():
            each.args.per_device_eval_batch_size = 9
        return {rate: each.train() and each.evaluate()["eval_loss"] for rate, each in trainers.items()}

    return ranks.agreed(body, 1)


def test_a_trial_has_the_global_batch_of_the_job_and_a_folder_of_its_own(ranks, search):
    settings = {"save_strategy": "steps", "save_steps": 6}
    found = ranks.agreed(lambda rank: scores(search(settings, ranks_per_trial=1)))
    assert found == close_to(alone(ranks, 8))
    saved = [path.relative_to(ranks.folder / "out").parts[0] for path in ranks.folder.glob("out/**/checkpoint-6")]
    assert sorted(saved) == ["run-0", "run-1", "run-2"]


@pytest.mark.parametrize("end", ["PRUNED", "FAIL"])
def test_a_trial_that_is_cut_short_ends_its_callbacks_once(ranks, search, end):
    def body(rank):
        events = []

        def step_end(state, control):
            if end == "FAIL" and rank == 1 and events.count("begin") == 2:
                toys.fail(KeyError())

        noting = On(train_begin=lambda *_: events.append("begin"), train_end=lambda *_: events.append("end"))
        pruner = optuna.pruners.ThresholdPruner(upper=0 if end == "PRUNED" else 9)
        pruner.prune = lambda study, trial, prune=pruner.prune: trial.number == 1 and prune(study, trial)
        study = search(
            {"callbacks": [noting, On(step_end=step_end)], "disable_tqdm": False}, pruner=pruner, catch=KeyError
        )
        return events, [trial.state.name for trial in study.trials]

    assert ranks.agreed(body) == (["begin", "end"] * 3, ["COMPLETE", end, "COMPLETE"])
    assert "on_train_end failed" not in ranks.output and (end == "PRUNED" or toys.fired_at(ranks.folder))


def test_a_preempted_trial_goes_on_from_its_checkpoint(ranks, search):
    def body(rank):
        steps = []

        def step_end(state, control):
            steps.append(state.global_step)
            if state.global_step == 3 and not Path("fired").exists():
                toys.fire()
                os.kill(os.getpid(), signal.SIGTERM)

        study = search({"callbacks": [On(step_end=step_end)]}, storage="study.log", load_if_exists=True)
        return scores(study), steps[0]

    assert ranks.launch(body, 1).codes == [143]
    found, first_step = ranks.agreed(body, 1)
    assert first_step == 4 and found == close_to(alone(ranks, 4))


def test_a_trial_leaves_no_counter_and_no_optimizer_behind(ranks, search):
    def body(rank):
        stopping, counters, optimizers = EarlyStoppingCallback(2, 9.0), [], []

        class Noting(toys.TrainerCallback):
            def on_train_begin(self, args, state, control, optimizer, **kwargs):
                counters.append(
                    (stopping.early_stopping_patience_counter, sum(each() is not None for each in optimizers))
                )
                optimizers.append(weakref.ref(optimizer))

        gc.disable()
        search({"callbacks": [stopping, Noting()], "metric_for_best_model": "loss"})
        return counters

    assert ranks.agreed(body) == [(0, 0)] * 3


def test_a_rate_that_the_optimizer_ignores_is_refused(ranks, search):
    class Deaf(toys.Trainer):
        def create_optimizer(self, *args):
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.0123)
            return self.optimizer

    def body(rank):
        with pytest.raises(ValueError, match=r"learning_rate.*changes nothing"):
            search({"cls": Deaf})

    ranks.run(body)
