"""A search that can be interrupted, for the tests of each kind of storage."""

import os
import signal

import optuna

import toys


def search(rank, storage, stop=None, **options):
    """`stop` is (signal, trial numbers, step), sent by the last rank to itself."""
    trials, steps = [], []

    def step(state, control):
        steps.append((trials[-1].number, state.global_step))
        if stop and rank == 1 and trials[-1].number in stop[1] and state.global_step == stop[2]:
            toys.fire()
            os.kill(os.getpid(), stop[0])

    build = lambda trial: trials.append(trial) or toys.Regressor(dropout=0.2)  # noqa: E731
    trainer = toys.searcher(build, callbacks=[toys.On(step_end=step)], **toys.KEEPING_BEST)
    defaults = {"max_trials": 4, "load_if_exists": True, "sampler": optuna.samplers.RandomSampler(0)}
    best = trainer.hyperparameter_search(toys.rate_space, storage=storage, **defaults | options)
    assert trainer.evaluate()["eval_loss"] == toys.close_to(best.objective)
    return toys.study_of(trainer).trials, steps


def survives_a_kill(ranks, storage):
    unbroken, _ = ranks.run(lambda rank: search(rank, None))[0]
    # Its checkpoints stay where the next study will put its own, and must not be taken for those.
    assert all(ranks.launch(lambda rank: search(rank, storage, (signal.SIGKILL, [2], 5))).codes)
    trials, steps = ranks.run(lambda rank: search(rank, storage))[1]
    assert [trial.state.name for trial in trials] == ["COMPLETE", "COMPLETE", "FAIL", "COMPLETE", "COMPLETE"]
    assert "its job died" in trials[2].user_attrs["failure"]
    assert steps[0] == (3, 5), "it did not go on from the checkpoint at step 4"
    for again, original in zip([*trials[:2], trials[3]], unbroken, strict=False):
        assert (again.params, again.value, again.intermediate_values) == (
            original.params,
            original.value,
            original.intermediate_values,
        )
    assert trials[4].params not in [trial.params for trial in trials[:4]]
    assert trials[3].user_attrs["metrics"]["eval_loss"] == trials[3].value
