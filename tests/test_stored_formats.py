"""What the release at commit 794a2f8 stored, and the names that it had, still work."""

import json
import pickle
import tarfile
from pathlib import Path

import pytest

import hf_ddp_ext
from stored import make
from toys import close_to


@pytest.fixture
def expected(ranks):
    with tarfile.open(Path(make.__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(ranks.folder, filter="data")
    return json.loads((ranks.folder / "expected.json").read_text())


@pytest.mark.parametrize("kind", ["own", "split"])
def test_a_preempted_run_goes_on_with_the_evaluation_that_it_owed(ranks, expected, kind):
    weights, evaluated_at = ranks.agreed(lambda rank: make.train(rank, kind, resume=True))
    assert weights == close_to(expected[kind][0]) and evaluated_at[:4] == expected[kind][1][:4]


def test_a_study_goes_on_from_its_interrupted_trials_checkpoint_and_keeps_its_unit(ranks, expected):
    def body(rank):
        from hf_ddp_ext.search import recovery

        recovery.LEASE_S, recovery.RENEW_S = 1, 0.2  # its job ran on another machine
        return make.search(rank)

    trials, steps = ranks.agreed(body)
    assert steps[0] == (2, 5)
    for (value, reported), (stored_value, stored_steps) in zip(trials, expected["search"], strict=True):
        assert value == close_to(stored_value) and reported == stored_steps


def test_earlier_import_paths():
    from hf_ddp_ext.cluster.placement import SetupError
    from hf_ddp_ext.watch.concat import distributed_concat

    assert distributed_concat is hf_ddp_ext.distributed_concat and issubclass(SetupError, ValueError)
    assert pickle.loads(b"chf_ddp_ext.watch.report\nRankFailure\n.").__name__ == "RankFailure"
