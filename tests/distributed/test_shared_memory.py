"""Averaging through shared memory gives the right mean, and a failure in the middle of it blocks nobody."""

import os
import re
import signal

import pytest
import torch

import toys
from hf_ddp_ext.distributed import shared_memory
from hf_ddp_ext.monitor.job import current
from hf_ddp_ext.trainer.strategies import all_reduce

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python has no anonymous files")


def in_the_middle_of_a_sum(fault):
    """Make this rank's tiny model use shared memory, and call `fault` once, between two barriers of one sum."""
    all_reduce.SHARE_FROM_BYTES = 0
    wait = shared_memory._PipeBarrier.wait

    def wait_after_the_fault(barrier, op):
        shared_memory._PipeBarrier.wait = wait
        fault()
        wait(barrier, op)

    shared_memory._PipeBarrier.wait = wait_after_the_fault


def test_tensors_of_any_size_and_type_get_their_mean(ranks):
    def body(rank):
        toys.arguments()
        arena, wrong = shared_memory.SharedArena.create(current().group), []
        for turn, count in enumerate([2_500_001, 1, 2, 7_000_003, 524_288] * 3):
            dtype = [torch.float64, torch.bfloat16, torch.float32][turn % 3]
            whole_numbers = ((torch.arange(count) + turn) % 61).to(dtype)  # their sums are exact, even in bfloat16
            values = whole_numbers + 3 * rank
            arena.average("a test", values)
            wrong += [] if torch.equal(values, whole_numbers + 3) else [(count, dtype)]
        return wrong

    assert ranks.agreed(body, 3) == []


def test_an_error_in_the_middle_of_a_sum_fails_only_its_trial(ranks):
    def body(rank):
        in_the_middle_of_a_sum(lambda: rank == 1 and toys.fail(ArithmeticError("injected")))
        trainer = toys.searcher()
        trainer.hyperparameter_search(toys.rate_space, n_trials=2, catch=ArithmeticError)
        return toys.states(trainer)

    assert ranks.agreed(body, 3) == ["FAIL", "COMPLETE"]
    assert (ranks.folder / "fired").exists()


def signal_self(number):
    toys.fire()
    os.kill(os.getpid(), number)


def test_a_rank_that_is_killed_in_the_middle_of_a_sum_is_named(ranks):
    def body(rank):
        in_the_middle_of_a_sum(lambda: rank == 1 and signal_self(signal.SIGKILL))
        toys.trainer().train()

    outcome = ranks.launch(body, 3)
    assert (ranks.folder / "fired").exists()
    assert all(outcome.codes) and re.search(r"Rank 1 on \S+ vanished", outcome.output)


@pytest.mark.slow
def test_ddp_timeout_ends_the_wait_for_a_rank_that_freezes_in_the_middle_of_a_sum(ranks):
    def body(rank):
        in_the_middle_of_a_sum(lambda: rank == 1 and signal_self(signal.SIGSTOP))
        toys.trainer(ddp_hang_timeout=0, ddp_timeout=6).train()

    outcome = ranks.launch(body, 3, deadline=45)
    assert (ranks.folder / "fired").exists()
    assert all(outcome.codes) and re.search(r"Rank 1 on \S+ has made no progress", outcome.output)
