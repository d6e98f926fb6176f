"""Studies that outlive their job."""

import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import optuna
import pytest

import studies
import toys
from harness import Ranks, wait_for
from hf_ddp_ext import optimize
from hf_ddp_ext.environments import network
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import journal_file, recovery, storage
from hf_ddp_ext.search.study.records import TrialRecord

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def stored(folder):
    return optuna.load_study(study_name="search", storage=storage.journal(folder / "study.log")).trials


def names(trials):
    return [trial.state.name for trial in trials]


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["deep/er/study.log", "sqlite:///study.db"])
def test_a_killed_trial_runs_again_from_its_checkpoint(ranks, place):
    studies.survives_a_kill(ranks, place)


def test_a_trial_that_keeps_killing_the_job_is_given_up(ranks):
    for _ in range(recovery.MOST_TRIES):
        assert all(ranks.launch(lambda rank: studies.search(rank, "study.log", (signal.SIGKILL, range(1, 9), 1))).codes)
    trials, _ = ranks.run(lambda rank: studies.search(rank, "study.log"))[0]
    assert names(trials) == ["COMPLETE", "FAIL", "FAIL", "FAIL", "COMPLETE", "COMPLETE"]
    assert trials[1].params == trials[3].params and "given up after 3 tries" in trials[3].user_attrs["failure"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks_per_trial", [2, 1])
def test_preemption_counts_toward_nothing(ranks, ranks_per_trial):
    options = {"ranks_per_trial": ranks_per_trial, "max_trials": 8, "pruner": optuna.pruners.NopPruner()}
    for step in (1, 2, 3, 4):
        stop = (signal.SIGTERM, range(99), step)
        assert ranks.launch(lambda rank, stop=stop: studies.search(rank, "study.log", stop, **options)).codes == [
            143,
            143,
        ]
        assert "RUNNING" not in names(stored(ranks.folder))
    trials, _ = ranks.run(lambda rank: studies.search(rank, "study.log", **options))[0]
    assert names(trials).count("COMPLETE") == 8 and names(trials).count("FAIL") >= 4 and "WAITING" not in names(trials)


def test_a_grid_is_finished_once(ranks):
    grid = {"sampler": optuna.samplers.GridSampler({"learning_rate": [0.01, 0.02, 0.03]}), "max_trials": None}
    ranks.launch(lambda rank: studies.search(rank, "study.log", (signal.SIGKILL, [1], 1), **grid))
    for _ in range(2):
        trials, _ = ranks.run(lambda rank: studies.search(rank, "study.log", **grid))[0]
        assert sorted(trial.params["learning_rate"] for trial in trials if trial.value) == [0.01, 0.02, 0.03]


@pytest.mark.parametrize("kind", ["grid", "brute force"])
def test_a_sampler_that_has_run_out_does_not_drop_interrupted_trials(ranks, kind):
    def body(rank, dies):
        def objective(trial):
            value = trial.suggest_categorical("x", [0, 1, 2])
            if dies:
                Path(f"began-{rank}").touch()
                wait_for(lambda: len(list(Path().glob("began-*"))) == 3)
                os.kill(os.getpid(), signal.SIGKILL)
            return value

        grid = optuna.samplers.GridSampler({"x": [0, 1, 2]})
        sampler = grid if kind == "grid" else optuna.samplers.BruteForceSampler()
        options = {"storage": "study.log", "load_if_exists": True, "ranks_per_trial": 1 if dies else 3}
        return optimize(objective, sampler=sampler, **options).trials

    assert all(ranks.launch(lambda rank: body(rank, True), 3).codes)
    trials = ranks.run(lambda rank: body(rank, False), 3)[0]
    assert names(trials)[:6] == ["FAIL"] * 3 + ["COMPLETE"] * 3
    assert {trial.value for trial in trials[3:]} == {0, 1, 2}


def test_waiting_out_the_lock_of_a_killed_job_is_no_hang(ranks):
    def body(rank):
        journal_file._STALE_LOCK_S = 4
        toys.arguments(ddp_hang_timeout=2)
        return names(optimize(lambda trial: 0.0, 1, storage="study.log", load_if_exists=True).trials)

    ranks.run(body)
    (ranks.folder / "study.log.lock").touch()
    assert ranks.agreed(body) == ["COMPLETE"] * 2
    assert "study.log is locked" in ranks.output


def elsewhere():
    """Be another host, whose leases are short."""
    network.machine = lambda: "another host"
    recovery.LEASE_S, recovery.RENEW_S = 3, 0.3


def test_a_dead_job_on_another_host_is_recognised_by_its_lease(ranks):
    ranks.launch(lambda rank: studies.search(rank, "study.log", (signal.SIGKILL, [1], 3)))
    trials, _ = ranks.run(lambda rank: elsewhere() or studies.search(rank, "study.log"))[0]
    assert names(trials) == ["COMPLETE", "FAIL", "COMPLETE", "COMPLETE", "COMPLETE"] and "another host" in ranks.output


@pytest.mark.parametrize("same_host", [True, False])
def test_a_live_jobs_trial_is_left_alone(ranks, same_host):
    journal, other = str(ranks.folder / "study.log"), Ranks(ranks.folder / "other")
    other.folder.mkdir()

    def slow(rank):
        recovery.RENEW_S = 0.3
        hold = toys.On(train_begin=lambda *_: Path("running").touch() or wait_for(Path("go on").exists))
        toys.searcher(callbacks=[hold]).hyperparameter_search(toys.rate_space, n_trials=1, storage=journal)

    def second(rank):
        same_host or elsewhere()
        toys.searcher().hyperparameter_search(toys.rate_space, n_trials=2, storage=journal, load_if_exists=True)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(other.run, slow, 1)
        wait_for((other.folder / "running").exists)
        ranks.run(second, 1)
        assert names(stored(ranks.folder)) == ["RUNNING", "COMPLETE", "COMPLETE"]
        (other.folder / "go on").touch()
        first.result()
    assert names(stored(ranks.folder)) == ["COMPLETE"] * 3


@pytest.mark.slow
def test_killing_a_search_at_20_random_moments_loses_no_finished_trial(ranks):
    draw, finished, options = random.Random(0), {}, {"n_trials": None, "max_trials": None}
    journal = ranks.folder / "study.log"
    # On a busy machine, no job may live long enough to finish a trial.
    ranks.run(lambda rank: studies.search(rank, "study.log", n_trials=1, max_trials=None))
    for _ in range(20):
        size = journal.stat().st_size if journal.exists() else 0

        def kill(processes, size=size):
            wait_for(lambda: journal.exists() and journal.stat().st_size > size)
            time.sleep(draw.uniform(0, 0.9))
            for process in processes:
                process.kill()

        ranks.launch(lambda rank: studies.search(rank, "study.log", **options), meanwhile=kill)
        now = {trial.number: (trial.params, trial.value) for trial in stored(ranks.folder) if trial.value is not None}
        assert finished.items() <= now.items()
        finished = now
    trials, _ = ranks.run(lambda rank: studies.search(rank, "study.log", n_trials=2, max_trials=None))[0]
    assert finished and not {"RUNNING", "WAITING"} & set(names(trials))


def test_a_torn_journal_is_mended_and_another_file_is_left_alone(tmp_path):
    path = tmp_path / "study.log"
    storage.open_study(Options(storage=path)).optimize(lambda trial: 1.0, 1)
    with path.open("ab") as file:
        file.write(b'{"op_code":4,"wor')
    storage.open_study(Options(storage=path, load_if_exists=True)).optimize(lambda trial: 2.0, 1)
    assert [trial.value for trial in stored(tmp_path)] == [1, 2]
    with pytest.raises(optuna.exceptions.DuplicatedStudyError, match="load_if_exists=True"):
        storage.open_study(Options(storage=path))
    with pytest.raises(ValueError, match="direction"):
        storage.open_study(Options(direction="maximize", storage=path, load_if_exists=True))
    path.write_text("my notes")
    with pytest.raises(ValueError, match="not an Optuna journal"):
        storage.open_study(Options(storage=path))
    assert path.read_text() == "my notes"


@pytest.mark.sampled
@pytest.mark.parametrize(("deadly_rank", "agent"), [(0, True), (0, False), (2, False)])
def test_a_death_costs_only_its_own_trial(ranks, deadly_rank, agent):
    def body(rank, dies):
        steps = []

        def step(state, control):
            steps.append(state.global_step)
            Path(f"training-{rank}").touch()
            if dies and rank == deadly_rank:
                wait_for(lambda: len(list(Path().glob("training-*"))) == 3)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2 * dies)

        trainer = toys.searcher(callbacks=[toys.On(step_end=step)], max_steps=60, eval_strategy="no")
        options = {"storage": "study.log", "load_if_exists": True, "ranks_per_trial": 1}
        trainer.hyperparameter_search(toys.rate_space, max_trials=3, **options)
        return len(steps), [TrialRecord.of(trial).deaths for trial in toys.study_of(trainer).trials if trial.value]

    assert all(ranks.launch(lambda rank: body(rank, True), 3, agent=agent).codes)
    results = ranks.run(lambda rank: body(rank, False), 3)
    assert sorted(results[0][1]) == [0, 0, 1]
    if agent or deadly_rank:  # a checkpoint needs the store, which otherwise dies with rank 0
        assert sum(steps for steps, _ in results) <= 3 * 60 - 2


def test_a_plain_workers_running_trial_is_left_alone(ranks):
    def body(rank):
        toys.searcher().hyperparameter_search(toys.rate_space, n_trials=1, storage="study.log", load_if_exists=True)

    ranks.run(body, 1)
    optuna.load_study(study_name="search", storage=storage.journal(ranks.folder / "study.log")).ask()
    ranks.run(body, 1)
    assert names(stored(ranks.folder)) == ["COMPLETE", "RUNNING", "COMPLETE"]
