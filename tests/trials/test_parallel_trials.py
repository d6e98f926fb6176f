"""ranks_per_trial."""

import time
from pathlib import Path

import optuna
import pytest
from optuna import pruners, samplers

import toys
from harness import wait_for
from hf_ddp_ext.search.on_each_rank import cut
from toys import KEEPING_BEST, On, Regressor, close_to, rate_space, searcher, states, study_of, weights


def test_groups_stay_within_hosts():
    assert cut(list("abab"), 2) == [[0, 2], [1, 3]]
    assert cut(list("aaabbb"), 2) == [[0, 1], [2, 5], [3, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["regressor", "bert", "stream"])
@pytest.mark.long_cases("regressor")
def test_a_trial_scores_the_same_on_any_number_of_ranks(ranks, kind):
    grid = {"learning_rate": [0.01, 0.1], "per_device_train_batch_size": [2, 3]}

    def body(rank, ranks_per_trial):
        batches = []
        rows = toys.sentences(29) if kind == "bert" else toys.points(29)
        build = (lambda: toys.classifier()) if kind == "bert" else (lambda: Regressor())
        options = {"data_collator": toys.padding_collator()} if kind == "bert" else {}
        spy = On(
            train_begin=lambda *_: batches.append(
                (
                    trainer.args.per_device_train_batch_size,
                    trainer.args.gradient_accumulation_steps,
                    trainer.args.world_size,
                )
            )
        )
        train = toys.Stream(rows) if kind == "stream" else rows
        trainer = searcher(build, train=train, evaluation=rows, callbacks=[spy], options=options, **toys.SGD)
        space = lambda trial: {name: trial.suggest_categorical(name, values) for name, values in grid.items()}  # noqa: E731
        trainer.hyperparameter_search(
            space, sampler=samplers.GridSampler(grid), pruner=pruners.NopPruner(), ranks_per_trial=ranks_per_trial
        )
        assert all(size * steps * count in (8, 12) and count == ranks_per_trial for size, steps, count in batches)
        assert kind != "bert" or all(steps == 1 for _, steps, _ in batches)
        assert (trainer.args.world_size, trainer.args.gradient_accumulation_steps) == (4, 1)
        return [
            value
            for _, value in sorted((sorted(trial.params.items()), trial.value) for trial in study_of(trainer).trials)
        ]

    whole = ranks.agreed(lambda rank: body(rank, 4), 4)
    assert len(whole) == 4
    for size in (1, 2):
        assert ranks.agreed(lambda rank, size=size: body(rank, size), 4) == close_to(whole)


@pytest.mark.slow
def test_a_free_group_takes_the_next_trial_and_a_slow_one_is_no_hang(ranks):
    def body(rank):
        def model_init(trial):
            if trial and trial.number == 0:
                wait_for(Path("6").exists)
                time.sleep(4)
            elif trial:
                Path(str(trial.number)).touch()
            return Regressor()

        trainer = searcher(model_init, ddp_hang_timeout=2, ddp_timeout=3)
        trainer.hyperparameter_search(rate_space, n_trials=7, sampler=samplers.RandomSampler(0), ranks_per_trial=1)
        return [trial.params["learning_rate"] for trial in study_of(trainer).trials]

    assert len(set(ranks.agreed(body, 3))) == 7


def test_a_failure_stays_in_its_group_and_the_best_model_reaches_all(ranks):
    def body(rank):
        failures = []

        def step(state, control):
            if rank == 3 and not failures:
                failures.append(1)
                toys.fail(KeyError("once"))

        trainer = searcher(callbacks=[On(step_end=step)], output_dir=f"host-{rank}", **KEEPING_BEST)
        options = {
            "catch": KeyError,
            "ranks_per_trial": 2,
            "keep_checkpoints": "best",
            "pruner": optuna.pruners.NopPruner(),
        }
        best = trainer.hyperparameter_search(rate_space, n_trials=6, **options)
        assert trainer.evaluate()["eval_loss"] == close_to(best.objective)
        return best.run_id, sorted(states(trainer)), weights(trainer.model)

    best, ends, _ = ranks.agreed(body, 4)
    assert ends == ["COMPLETE"] * 5 + ["FAIL"]
    assert {path.parent.name for path in ranks.folder.glob("host-*/*/checkpoint-*")} == {f"run-{best}"}


def test_presharded_data_is_refused(ranks):
    def body(rank):
        with pytest.raises(ValueError, match="whole training data"):
            searcher(ddp_presharded_data=True).hyperparameter_search(rate_space, ranks_per_trial=1)

    ranks.run(body)
