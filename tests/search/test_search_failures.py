"""A trial that fails on one rank."""

import random
import subprocess
import sys
import threading
import time

import optuna
import psutil
import pytest
import torch
import torch.distributed as dist

import toys
from toys import KEEPING_BEST, On, Regressor, rate_space, searcher, states, study_of

PLACES = ["hp_space", "model_init", "data", "forward", "backward", "callback", "metrics", "saving", "train_end"]


class Boom(Exception):
    pass


def rigged(should_fail, **changes):
    """A trainer and its search space, which raise Boom wherever `should_fail(trial number, place)` says so."""
    current = [None]

    def visit(place):
        if current[0] is not None and should_fail(current[0], place):
            toys.fail(Boom(f"in {place}"))

    def spy(hidden, row):
        if hidden.requires_grad:
            visit("forward")
            hidden.register_hook(lambda gradient: visit("backward"))

    def model_init(trial):
        current[0] = trial and trial.number
        visit("model_init")
        return Regressor(spy=spy)

    def space(trial):
        current[0] = trial.number
        visit("hp_space")
        return rate_space(trial)

    class Saving(toys.Trainer):
        def _save_rng_state(self, output_dir):
            visit("saving")
            super()._save_rng_state(output_dir)

    options = {
        "compute_metrics": lambda prediction: visit("metrics") or {},
        "data_collator": lambda rows: visit("data") or toys.collate(rows),
    }
    callbacks = [On(step_end=lambda *_: visit("callback"), train_end=lambda *_: visit("train_end"))]
    # Tiny buckets, so that some are on their way when backward fails.
    settings = KEEPING_BEST | {"ddp_bucket_cap_mb": 0, "load_best_model_at_end": False} | changes
    return searcher(model_init, cls=Saving, options=options, callbacks=callbacks, **settings), space


def survive_every_place(ranks, count, prepare=lambda: None):
    def body(rank):
        prepare()
        trainer, space = rigged(
            lambda n, place: n < len(PLACES) and place == PLACES[n] and rank == n % count, max_steps=2
        )
        best = trainer.hyperparameter_search(space, n_trials=len(PLACES) + 1, catch=(Boom,))
        return best.run_id, [(trial.state.name, trial.user_attrs) for trial in study_of(trainer).trials]

    best, trials = ranks.agreed(body, count)
    assert best == str(len(PLACES))
    for number, (place, (state, attrs)) in enumerate(zip(PLACES, trials, strict=False)):
        assert (state, attrs["failed_rank"]) == ("FAIL", number % count)
        assert f"Boom: in {place}" in attrs["failure"] and "Traceback" in attrs["traceback"]


@pytest.mark.sampled
@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.long_cases("-5$")
def test_a_caught_error_anywhere_fails_one_trial(ranks, each_backend, count):
    survive_every_place(ranks, count)


def test_ranks_are_freed_without_cutting_connections_as_on_windows(ranks):
    def prepare():
        from hf_ddp_ext.distributed import compat

        compat.CAN_CUT_GLOO = False

    survive_every_place(ranks, 3, prepare)


@pytest.mark.skipif(sys.platform == "win32", reason="gloo cannot be woken there")
@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.long_cases("-5$")
def test_ranks_are_freed_from_the_users_own_collective(ranks, each_backend, count):
    def body(rank):
        trials = []

        def step(state, control):
            if trials[-1].number < 3 and rank == trials[-1].number:
                toys.fail(Boom())
            dist.all_reduce(values := torch.ones(1000, device=trainer.args.device))
            values.sum().item()  # on NCCL the host waits only here

        trainer = searcher(lambda trial: trials.append(trial) or Regressor(), callbacks=[On(step_end=step)])
        trainer.hyperparameter_search(rate_space, n_trials=4, catch=Boom)
        return states(trainer), [trial.user_attrs.get("failed_rank") for trial in study_of(trainer).trials]

    assert ranks.agreed(body, count) == (["FAIL"] * 3 + ["COMPLETE"], [0, 1, 2, None])


@pytest.mark.parametrize("ranks_per_trial", [3, 1])
def test_an_uncaught_error_is_raised_everywhere_and_the_trainer_goes_on(ranks, each_backend, ranks_per_trial):
    def body(rank):
        trainer, space = rigged(lambda number, place: rank == 2 and place == "backward")
        with pytest.raises(Boom, match="in backward") as caught:
            trainer.hyperparameter_search(space, n_trials=50, catch=KeyError, ranks_per_trial=ranks_per_trial)
        assert rank == 2 or "Rank 2" in str(caught.value)
        assert len(states(trainer)) < 50 and "RUNNING" not in states(trainer)
        trainer.train()
        return trainer.args.world_size, trainer.args.learning_rate, toys.weights(trainer.model)

    assert ranks.agreed(body, 3)[:2] == (3, toys.LR)


class Refused(Exception):
    def __init__(self, status, connection):
        super().__init__(f"status {status}")
        self._status, self.connection = status, connection

    @property
    def status(self):
        return self._status


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: OSError(28, "No space left", "out/model"), {"errno": 28, "filename": "out/model"}),
        (lambda: subprocess.CalledProcessError(3, "score", "text"), {"returncode": 3, "stdout": "text"}),
        (lambda: Refused(429, threading.Lock()), {"status": 429}),
    ],
    ids=["fields in C", "fields in Python", "a property, beside what cannot be sent"],
)
def test_a_handler_reads_the_same_attributes_on_every_rank(ranks, make, expected):
    def body(rank):
        def step(state, control):
            if rank == 1:
                raise make()

        with pytest.raises(type(make())) as caught:
            searcher(callbacks=[On(step_end=step)]).hyperparameter_search(rate_space, n_trials=1)
        assert hasattr(caught.value, "connection") == isinstance(caught.value, Refused)
        return {name: getattr(caught.value, name) for name in expected}

    assert ranks.run(body, 3) == [expected] * 3
    assert "likeness" not in next(ranks.folder.rglob("hf_ddp_ext_report.json")).read_text()


def test_one_except_clause_catches_on_every_rank_wherever_the_class_is_defined(ranks):
    def body(rank):
        class Local(Exception):
            pass

        cases = [
            (Local, Local),
            (MemoryError, MemoryError),
            (lambda: FileNotFoundError(2, "gone"), FileNotFoundError),
            (lambda: type("OnlyOnThisRank", (KeyError,), {})(), KeyError),
        ]
        for make, clause in cases:

            def step(state, control, make=make):
                if rank == 1:
                    raise make()

            with pytest.raises(clause) as caught:
                searcher(callbacks=[On(step_end=step)]).hyperparameter_search(rate_space, n_trials=1)
            assert rank == 1 or "Rank 1" in str(caught.value)

    ranks.run(body, 3)


def test_when_no_trial_succeeds_the_error_says_why(ranks):
    def body(rank):
        trainer, space = rigged(lambda number, place: rank == 1 and number < 2 and place == "forward")
        with pytest.raises(ValueError) as caught:
            trainer.hyperparameter_search(
                space, lambda metrics: float("nan"), 3, catch=Boom, pruner=optuna.pruners.NopPruner()
            )
        return str(caught.value)

    message = ranks.agreed(body)
    assert (
        "No trial succeeded" in message
        and "Boom: in forward" in message
        and "trial 2: The objective was nan" in message
    )


def test_errors_inside_optuna_reach_all_ranks(ranks):
    def body(rank):
        trainer = searcher()
        with pytest.raises(Boom, match="from a callback"):
            trainer.hyperparameter_search(
                rate_space, callbacks=[lambda study, trial: toys.fail(Boom("from a callback"))]
            )
        with pytest.raises(ValueError, match="low"):
            trainer.hyperparameter_search(lambda trial: {"seed": trial.suggest_int("seed", 5, 1)})
        return states(trainer)

    assert ranks.agreed(body) == ["FAIL"]


def test_a_slow_optuna_callback_is_not_a_hang(ranks):
    def body(rank):
        trainer = searcher(ddp_hang_timeout=2, ddp_timeout=3)
        trainer.hyperparameter_search(rate_space, n_trials=1, callbacks=[lambda study, trial: time.sleep(5)])
        return states(trainer)

    assert ranks.agreed(body) == ["COMPLETE"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="broken groups are set aside there, with their sockets")
@pytest.mark.long
def test_200_trials_with_a_third_failing_leak_nothing(ranks):
    def body(rank):
        draw = random.Random(0)
        faults = {n: (draw.randrange(3), draw.choice(PLACES)) for n in draw.sample(range(200), 67)}
        usage, process = {}, psutil.Process()

        def should_fail(number, place):
            if place == "hp_space":
                usage[number] = (process.memory_info().rss >> 20, process.num_threads(), process.num_fds())
            return faults.get(number) == (rank, place)

        trainer, space = rigged(should_fail, max_steps=2)
        hook = sys.excepthook
        options = {"sampler": optuna.samplers.RandomSampler(0), "pruner": optuna.pruners.NopPruner()}
        trainer.hyperparameter_search(space, n_trials=200, catch=Boom, keep_checkpoints="best", **options)
        assert [number for number, state in enumerate(states(trainer)) if state == "FAIL"] == sorted(faults)
        assert sys.excepthook is hook and threading.active_count() < 6
        return [
            [min(usage[n][kind] for n in window) for window in (range(20, 40), range(180, 200))] for kind in range(3)
        ]

    for memory, threads, descriptors in ranks.run(body, 3, deadline=300):
        print("MiB, threads and descriptors, early and late:", memory, threads, descriptors)
        assert memory[1] - memory[0] < 25 and threads[1] <= threads[0] and descriptors[1] <= descriptors[0]
