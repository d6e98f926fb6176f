"""Objectives and search options as people write them, where a slip would give a wrong score without a word."""

import os
import signal
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch.distributed as dist
from torch import nn

import toys
from hf_ddp_ext import PruningCallback, optimize
from toys import EVALUATING, close_to, points, rate_space, searcher, trainer


def test_an_objective_may_end_as_a_script_does(ranks):
    def body(rank):
        def objective(trial):
            (trained := trainer(max_steps=2)).train()
            trained.accelerator.end_training()
            dist.destroy_process_group()
            return trial.number

        return [trial.value for trial in optimize(objective, 5, ranks_per_trial=1).trials]

    assert ranks.agreed(body) == [0, 1, 2, 3, 4]


def test_parallel_trials_refuse_a_stream_that_was_split_over_the_whole_job(ranks):
    datasets = pytest.importorskip("datasets")

    def body(rank):
        from datasets.distributed import split_dataset_by_node

        def objective(trial, size):
            whole = datasets.Dataset.from_list(toys.sentences(16)).to_iterable_dataset()
            own = split_dataset_by_node(whole, dist.get_rank(), size)
            return trainer(toys.classifier(), train=own, max_steps=2).train().training_loss

        assert optimize(lambda trial: objective(trial, 1), 2, ranks_per_trial=1).best_value > 0
        with pytest.raises(ValueError, match="not sharded over the 1 rank"):
            optimize(lambda trial: objective(trial, 2), 2, ranks_per_trial=1, catch=Exception)

        def presharded(rows):
            return lambda _: trainer(train=rows, ddp_presharded_data=True).train().training_loss

        assert len(optimize(presharded(points(40)), 4, ranks_per_trial=1).trials) == 4
        with pytest.raises(ValueError, match="each sees only a part"):
            optimize(presharded(points(40)[rank::2]), None, ranks_per_trial=1)

    ranks.run(body)


@pytest.mark.parametrize("first", [0, 1])
def test_the_study_keeps_rank_0s_reports_and_attributes(ranks, first):
    def body(rank):
        def objective(trial):
            for turn in (first, 1 - first):
                if rank == turn:
                    trial.report(0.9 if rank == 0 else 0.0, 1)
                    trial.set_user_attr("accuracy", 0.9 if rank == 0 else None)
                dist.barrier()
            return 0.9

        [trial] = optimize(objective, 1).trials
        assert (trial.intermediate_values, trial.user_attrs) == ({1: 0.9}, {"accuracy": 0.9})

    outcome = ranks.launch(body)
    assert outcome.codes == [0, 0] and "Ranks report different values" in outcome.output


@pytest.mark.parametrize("offered", [["q", "k", "v"], [nn.ReLU, nn.Tanh, nn.GELU]], ids=["text", "classes"])
def test_choices_in_another_order_on_each_rank_give_one_value(ranks, offered):
    def body(rank):
        got = []

        def objective(trial):
            for turn in range(3):
                if rank == (turn + trial.number) % 3:
                    got.append(trial.suggest_categorical("part", offered[rank:] + offered[:rank]))
                dist.barrier()
            return 0

        assert [trial.params["part"] for trial in optimize(objective, 4).trials] == got
        return got

    assert len(ranks.agreed(body, 3)) == 4


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_other_classes_under_one_name_are_other_choices():
    def objective(trial):
        trial.suggest_categorical("activation", [[nn.ReLU, nn.Tanh], [nn.GELU, nn.SiLU]][trial.number])
        return 0

    with pytest.raises(ValueError, match="choices of 'activation' differ"):
        optimize(objective, 2)


def test_a_direction_must_fit_the_study_that_is_passed(ranks):
    def body(rank):
        with pytest.raises(ValueError, match=r"direction='maximize', but the study .* \['minimize'\]"):
            optimize(lambda trial: trial.number, 2, study=optuna.create_study(), direction="maximize")
        study = optuna.create_study(direction="maximize")
        best = searcher().hyperparameter_search(rate_space, n_trials=2, study=study)
        assert best.objective == max(trial.value for trial in study.trials)

    ranks.run(body, 1)


@pytest.mark.slow
@pytest.mark.parametrize("logging_steps", [2, 500])
def test_a_retried_trial_has_the_training_losses_of_an_unbroken_one(ranks, logging_steps):
    def body(rank, name, stops=False):
        def interrupt():
            toys.fire()
            os.kill(os.getpid(), signal.SIGTERM)

        def objective(trial):
            settings = {"save_strategy": "steps", "save_steps": 3, "logging_strategy": "steps", "max_steps": 9}
            losses = []
            for fold in range(2):
                callbacks = [toys.at_step(5, interrupt)] * (stops and fold == 1)
                trained = trainer(callbacks=callbacks, output_dir=name, logging_steps=logging_steps, **settings)
                losses.append(trained.train().training_loss)
                losses += [each["loss"] for each in trained.state.log_history if "loss" in each]
            trial.set_user_attr("losses", losses)
            return 0

        study = optimize(objective, storage=f"{name}.log", load_if_exists=True, max_trials=1)
        return study.best_trial.user_attrs["losses"]

    ranks.launch(lambda rank: body(rank, "broken", stops=True))
    assert toys.fired_at(ranks.folder)
    assert ranks.agreed(lambda rank: body(rank, "broken")) == close_to(ranks.agreed(lambda rank: body(rank, "whole")))


def test_a_second_output_folder_keeps_another_searchs_checkpoints(ranks):
    def body(rank):
        def objective(trial):
            for root in "AB":
                trainer(output_dir=root, save_strategy="steps", save_steps=6).train()
            return -trial.number

        Path("B/run-0/checkpoint-6").mkdir(parents=True)
        optimize(objective, 2, keep_checkpoints="best")
        return sorted(path.parent.as_posix() for path in Path().rglob("checkpoint-6"))

    assert ranks.agreed(body, 1) == ["A/run-1/trainer-0", "B/run-0", "B/run-1/trainer-1"]


def test_the_objectives_own_metrics_attribute_is_kept(ranks):
    def body(rank):
        def objective(trial):
            trainer(callbacks=[PruningCallback(trial, "eval_loss")], **EVALUATING).train()
            if trial.number:
                trial.set_user_attr("metrics", {"test_f1": 0.9})
            return 0

        return [trial.user_attrs["metrics"] for trial in optimize(objective, 2).trials]

    ours, own = ranks.agreed(body, 1)
    assert "eval_loss" in ours and own == {"test_f1": 0.9}


def test_max_trials_is_not_cut_to_trainers_default_and_counts_may_come_from_numpy(ranks):
    def body(rank):
        searched = searcher(train=points(4), evaluation=points(4), max_steps=1)
        searched.hyperparameter_search(rate_space, max_trials=np.int64(21))
        counts = [len(toys.states(searched)), len(optimize(lambda trial: 0.25, np.int64(3)).trials)]
        with pytest.raises(ValueError, match=r"\['learning_rate'\] would not be applied.*BestRun"):
            searched.train(trial=toys.study_of(searched).best_trial)
        return counts

    assert ranks.agreed(body, 1) == [21, 3]


def test_a_trainer_without_the_callback_is_part_of_the_trial(ranks):
    def body(rank, stock):
        def objective(trial):
            trained = trainer(stock=stock, learning_rate=[0.2, 1e-4][trial.number], **toys.KEEPING_BEST)
            trained.train()
            trial.set_user_attr("folder", Path(trained.args.output_dir).parts[1:])
            return trained.evaluate()["eval_loss"]

        trials = optimize(objective, 2, ranks_per_trial=1).trials
        outside = trainer(stock=True)
        assert outside.evaluate()["eval_loss"] != close_to(trainer().evaluate()["eval_loss"]), "it should be stock"
        return [(trial.value, trial.user_attrs["folder"][1]) for trial in trials]

    assert ranks.agreed(lambda rank: body(rank, True)) == ranks.agreed(lambda rank: body(rank, False))


@pytest.mark.parametrize("scheduler", [None, "halving"])
def test_pruning_waits_for_an_evaluation_that_has_its_metric(ranks, scheduler):
    def body(rank):
        def objective(trial, metric):
            def late(outputs):
                return {"error": float(trial.number)} if trained.state.global_step > 2 else {}

            callbacks = [PruningCallback(trial, metric)]
            trained = trainer(callbacks=callbacks, options={"compute_metrics": late}, **EVALUATING)
            trained.train()
            return trained.evaluate()["eval_error"]

        study = optimize(lambda trial: objective(trial, "error"), 2, scheduler=scheduler)
        with pytest.raises(ValueError, match=r"watches 'eval_eror'.*Did you mean 'eval_error'"):
            optimize(lambda trial: objective(trial, "eval_eror"), 2, scheduler=scheduler)
        return study.best_trial.number, min(study.best_trial.intermediate_values) > 2

    assert ranks.agreed(body) == (0, True)
