"""What a search promises when nothing fails. Each test also runs on NCCL and on its stand-in."""

import pickle
import time
import weakref
from pathlib import Path

import optuna
import pytest
import torch
import transformers
from optuna import pruners, samplers

import toys
from hf_ddp_ext.trainer import strategies
from hf_ddp_ext.trainer.strategies.base import StockStrategy
from toys import KEEPING_BEST, On, Regressor, close_to, rate_space, searcher, states, study_of, weights

pytestmark = pytest.mark.usefixtures("each_backend")


def test_a_pruned_search_equals_one_process(ranks):
    def search(rank, size):
        trainer = searcher(per_device_train_batch_size=size, train=toys.points(48), **toys.SGD)
        best = trainer.hyperparameter_search(
            rate_space, n_trials=9, sampler=samplers.TPESampler(seed=0, n_startup_trials=7)
        )
        return best.run_id, states(trainer), [trial.value for trial in study_of(trainer).trials]

    together, alone = ranks.agreed(lambda rank: search(rank, 4)), ranks.agreed(lambda rank: search(rank, 8), 1)
    assert "PRUNED" in together[1]
    assert together[:2] == alone[:2]
    assert together[2] == close_to(alone[2])


def test_trials_score_what_stock_trainer_scores(ranks):
    def search(rank, stock):
        trainer = searcher(lambda: Regressor(seed=None, dropout=0.3), stock=stock, evaluation=toys.points(8))
        best = trainer.hyperparameter_search(rate_space, n_trials=2, sampler=samplers.RandomSampler(0))
        return best and (best.objective, best.hyperparameters)

    stock, ours = (ranks.run(lambda rank, stock=stock: search(rank, stock))[0] for stock in (True, False))
    assert ours == (close_to(stock[0], 1e-7), stock[1])


def test_samplers_and_pruners(ranks):
    def body(rank):
        trainer, counts = searcher(max_steps=4), []
        space = lambda trial: {"learning_rate": trial.suggest_float("rate", 0.01, 0.03, step=0.01)}  # noqa: E731
        for options in (
            {"sampler": samplers.GridSampler({"rate": [0.01, 0.02]})},
            {"sampler": samplers.BruteForceSampler()},
            {"sampler": samplers.NSGAIISampler(population_size=2), "pruner": pruners.SuccessiveHalvingPruner()},
            {"sampler": samplers.TPESampler(), "pruner": pruners.HyperbandPruner(1, 4)},
            {"sampler": samplers.GridSampler({"rate": [0.01, 0.02, 0.03]}), "pruner": pruners.HyperbandPruner(1, 4)},
        ):
            trainer.hyperparameter_search(space, n_trials=4, **options)
            counts.append(len(states(trainer)))
        return counts

    assert ranks.agreed(body) == [2, 3, 4, 4, 3]


def test_conditional_values_in_model_init_are_exact_on_all_ranks(ranks):
    def body(rank):
        drawn = []

        def model_init(trial):
            if trial is None:
                return Regressor()
            shape = trial.suggest_categorical("shape", [(4, "small"), (9, "large"), None])
            extra = trial.suggest_float("dropout", 0, 0.1) if shape else None
            if rank == 1:
                trial.set_user_attr("only", "rank 1")
                trial.suggest_int("private", 0, 9)
            drawn.append((shape, extra))
            return Regressor(shape[0] if shape else 2, dropout=extra or 0)

        trainer = searcher(model_init, max_steps=2)
        trainer.hyperparameter_search(rate_space, n_trials=6, sampler=samplers.RandomSampler(1))
        trials = study_of(trainer).trials
        assert drawn[:6] == [(trial.params["shape"], trial.params.get("dropout")) for trial in trials]
        assert all(trial.user_attrs["only"] == "rank 1" for trial in trials)
        return drawn

    assert {extra is None for _, extra in ranks.agreed(body)} == {True, False}


def test_timeout_and_no_trial_limit(ranks):
    def body(rank):
        trainer = searcher(callbacks=[On(train_begin=lambda *_: time.sleep(0.3))])
        trainer.hyperparameter_search(rate_space, n_trials=None, timeout=1)
        return states(trainer)

    assert 1 <= len(ranks.agreed(body)) <= 4


def test_several_objectives(ranks):
    def body(rank):
        trainer = searcher()
        objectives = lambda metrics: [metrics["eval_loss"], trainer.args.learning_rate]  # noqa: E731
        front = trainer.hyperparameter_search(rate_space, objectives, 4, ["minimize", "minimize"])
        assert [run.run_id for run in front] == [str(trial.number) for trial in study_of(trainer).best_trials]
        return front

    assert all(run.objective[1] == run.hyperparameters["learning_rate"] for run in ranks.agreed(body))


@pytest.mark.parametrize("who", ["optuna callback", "trial.study", "own study"])
def test_a_ready_study_can_be_stopped(ranks, who):
    def body(rank):
        study, seen = optuna.create_study(), []
        study.enqueue_trial({"learning_rate": 0.125})

        def space(trial):
            if trial.number == 1 and rank == 1 and who != "optuna callback":
                (study if who == "own study" else trial.study).stop()
            return rate_space(trial)

        def after(study, trial):
            seen.append(trial.number)
            if trial.number == 1 and who == "optuna callback":
                study.stop()

        searcher().hyperparameter_search(space, n_trials=9, study=study, callbacks=[after])
        assert seen == ([0, 1] if rank == 0 else [])
        return [trial.params["learning_rate"] for trial in study.trials]

    rates = ranks.agreed(body)
    assert len(rates) == 2 and rates[0] == 0.125


@pytest.mark.parametrize("who", ["trial.study", "own study"])
@pytest.mark.parametrize("where", ["hp_space", "model_init"])
def test_the_trial_that_stopped_the_study_can_win_and_be_trained_again(ranks, who, where):
    def body(rank):
        study, calls = optuna.create_study(), []

        def stop_in(place, trial):
            if trial is not None and place == where:
                calls.append(trial.number)
                (study if who == "own study" else trial.study).stop()

        def space(trial):
            stop_in("hp_space", trial)
            return rate_space(trial)

        def model_init(trial):
            stop_in("model_init", trial)
            return toys.Regressor()

        trainer = searcher(model_init=model_init)
        best = trainer.hyperparameter_search(space, n_trials=9, study=study)
        held = trainer.evaluate()["eval_loss"]
        trainer.train(trial=best)
        assert calls == [0, 0, 0] and len(study.trials) == 1
        assert held == pytest.approx(best.objective) == trainer.evaluate()["eval_loss"]
        with pytest.raises(RuntimeError, match="inside an objective"):  # Optuna's own is back
            study.stop()

    ranks.run(body)


def test_user_code_that_prunes_on_all_ranks_keeps_the_group(ranks):
    def body(rank):
        trials = []

        def judge(state, control):
            trials[-1].report(1.0 if trials[-1].number else 0.0, 100 + state.global_step)
            if trials[-1].should_prune():
                raise optuna.TrialPruned

        trainer = searcher(
            lambda trial: trials.append(trial) or Regressor(), callbacks=[On(step_end=judge)], eval_strategy="no"
        )
        group = torch.distributed.group.WORLD
        trainer.hyperparameter_search(rate_space, n_trials=3, pruner=pruners.ThresholdPruner(upper=0.5))
        return states(trainer), torch.distributed.group.WORLD is group

    assert ranks.agreed(body) == (["COMPLETE", "PRUNED", "PRUNED"], True)


def test_values_are_applied_whole_and_taken_back(ranks):
    def body(rank):
        seen = []

        def look(state, control):
            args = trainer.args
            smoothing = trainer.label_smoother and trainer.label_smoother.epsilon
            seen.append(
                (args.num_train_epochs, state.eval_steps, args.lr_scheduler_type.value, state.max_steps, smoothing)
            )
            assert trainer.accelerator.mixed_precision == ("bf16" if len(seen) == 1 else "no")

        def space(trial):
            changes = {"num_train_epochs": 0.5, "logging_steps": 2, "lr_scheduler_type": "cosine", "bf16": True}
            return (
                changes | {"per_device_train_batch_size": 2.0, "label_smoothing_factor": 0.25}
                if trial.number == 0
                else {}
            )

        rows = toys.sentences(16)
        trainer = searcher(
            lambda: toys.classifier(),
            callbacks=[On(train_begin=look)],
            train=rows,
            evaluation=rows,
            max_steps=-1,
            num_train_epochs=1,
            eval_steps=None,
            logging_steps=1,
        )
        before = trainer.args.to_dict()
        trainer.hyperparameter_search(space, n_trials=2)
        assert trainer.args.to_dict() == before
        return seen

    assert ranks.agreed(body) == [(0.5, 2, "cosine", 2, 0.25), (1, 1, "linear", 2, None)]


def test_the_best_model_reaches_ranks_with_no_shared_disk(ranks):
    def body(rank):
        def model_init(trial):
            return Regressor(trial.suggest_int("width", 2, 30) if trial else 2)

        # A rate this high makes the loss rise again, so the best evaluation is not the last.
        trainer = searcher(model_init, output_dir=f"host-{rank}", **KEEPING_BEST | {"save_steps": 4, "max_steps": 10})
        space = lambda trial: {"learning_rate": trial.suggest_float("rate", 0.5, 0.9), "lr_scheduler_type": "constant"}  # noqa: E731
        best = trainer.hyperparameter_search(
            space, n_trials=3, sampler=samplers.RandomSampler(0), hp_name=lambda t: f"w{t.params['width']}-{t.number}"
        )
        trials = study_of(trainer).trials
        assert all(trial.value == min(trial.intermediate_values.values()) for trial in trials)
        assert any(trial.value != trial.intermediate_values[10] for trial in trials)
        assert trainer.evaluate()["eval_loss"] == close_to(best.objective, 1e-7)
        assert Path("host-0", f"w{best.hyperparameters['width']}-{best.run_id}").is_dir()
        return weights(trainer.model)

    ranks.agreed(body)


def test_each_model_is_freed_before_the_next_and_each_run_is_closed(ranks):
    def body(rank):
        alive, events, trials = [], [], []

        def model_init(trial):
            assert not any(reference() for reference in alive)
            trials.append(trial)
            model = Regressor()
            model.cycle = [model]
            alive.append(weakref.ref(model))
            return model

        def step(state, control):
            alive.append(weakref.ref(trainer.optimizer.optimizer))
            if rank == 1 and trials[-1].number in (1, 2):
                raise [optuna.TrialPruned, KeyError][trials[-1].number - 1]

        spy = On(
            train_begin=lambda state, _: events.append(state.trial_name),
            step_end=step,
            log=lambda *_: events[-1] != "end" or events.append("log after the end"),
            train_end=lambda *_: events.append("end"),
        )
        trainer = searcher(model_init, callbacks=[spy], eval_strategy="no")
        trainer.hyperparameter_search(rate_space, n_trials=4, catch=KeyError)
        return states(trainer), events

    assert ranks.agreed(body) == (
        ["COMPLETE", "PRUNED", "FAIL", "COMPLETE"],
        [event for number in range(4) for event in (f"run-{number}", "end")],
    )


def test_tensorboard_has_one_run_for_each_trial(ranks):
    pytest.importorskip("tensorboard")

    def body(rank):
        trainer = searcher(report_to="tensorboard")
        trainer.hyperparameter_search(
            rate_space, n_trials=3, sampler=samplers.GridSampler({"learning_rate": [1e-4, 0.1, 0.2]})
        )

    ranks.run(body)
    assert sorted(path.parent.name for path in ranks.folder.rglob("events.out*")) == ["run-0", "run-1", "run-2"]


def test_there_is_one_progress_bar(ranks):
    def body(rank):
        trainer = searcher(disable_tqdm=False)
        trainer.hyperparameter_search(rate_space, n_trials=2)
        return any(isinstance(each, transformers.ProgressCallback) for each in trainer.callback_handler.callbacks)

    assert ranks.agreed(body)
    assert "2 of 2 done, best so far" in ranks.output and "left" in ranks.output
    assert "0/6" not in ranks.output


def test_bad_options_are_refused_on_all_ranks_and_the_trainer_goes_on(ranks):
    def body(rank):
        trainer = searcher()
        for options, expected in (
            ({"n_jobs": 2}, "threads.*ranks_per_trial"),
            ({"ranks_per_trial": 3}, "one of: 1, 2"),
            ({"samplr": None}, "Did you mean 'sampler'"),
            ({"study": optuna.create_study(), "storage": "x.log"}, "storage cannot apply"),
            ({"max_trials": -1}, "0 or more"),
            ({"storage": "."}, "is a folder"),
        ):
            with pytest.raises((ValueError, TypeError), match=expected):
                trainer.hyperparameter_search(rate_space, n_trials=1, **options)
        return trainer.hyperparameter_search(rate_space, n_trials=1).run_id

    assert ranks.agreed(body) == "0"


def test_a_strategy_that_is_left_to_stock_agrees_on_values_and_refuses_what_replaces_the_group(ranks):
    """FSDP1, tensor parallelism and XLA need accelerators. The stand-in is stock DDP that we are told not to touch."""

    def body(rank):
        strategies.choose = lambda trainer, group: StockStrategy(trainer, group, "FSDP1")
        trainer = searcher(evaluation=toys.points(8))
        for options in ({"catch": ValueError}, {"ranks_per_trial": 1}):
            with pytest.raises(ValueError, match=r"needs DDP.*FSDP1"):
                trainer.hyperparameter_search(rate_space, **options)
        best = trainer.hyperparameter_search(rate_space, n_trials=8, sampler=samplers.RandomSampler(0))
        return best, states(trainer)

    assert "PRUNED" in ranks.agreed(body)[1]


def test_user_code_may_pickle_the_study_and_use_it_when_the_best_model_is_built(ranks):
    def body(rank):
        def space(trial):
            values = rate_space(trial)
            assert values not in [other.params for other in trial.study.trials if other.number != trial.number]
            assert len(trial.study.get_trials(states=[optuna.trial.TrialState.COMPLETE])) == trial.number
            if trial.number == 1:
                trial.study.stop()
            return values

        saved, trainer = [], searcher(**KEEPING_BEST | {"save_strategy": "best"})
        best = trainer.hyperparameter_search(space, callbacks=[lambda study, trial: saved.append(pickle.dumps(study))])
        assert [len(pickle.loads(data).trials) for data in saved] == ([1, 2] if rank == 0 else [])
        assert trainer.evaluate()["eval_loss"] == close_to(best.objective)

    ranks.run(body)
