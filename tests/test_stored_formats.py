"""What earlier releases stored still opens and resumes."""

import json
import tarfile
from pathlib import Path

import pytest

import sweeps
from commands import result_in
from hf_ddp_ext.search.study import recovery
from stored import make
from toys import close_to


def unpack(version, folder):
    with tarfile.open(Path(make.__file__).with_name(f"format-{version}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


def shorten_leases():
    """The stored studies' jobs ran on another machine."""
    recovery.LEASE_S, recovery.RENEW_S = 1, 0.2


@pytest.mark.parametrize("version", [1, 2])
def test_preempted_runs_and_an_interrupted_search_go_on_from_their_checkpoints(ranks, version):
    def body(rank):
        shorten_leases()
        return {kind: make.train(rank, kind, resume=True) for kind in ("own", "split")}, make.search(rank)

    expected = unpack(version, ranks.folder)
    runs, (trials, steps) = ranks.agreed(body)
    assert "is passed over" not in ranks.output
    for kind, (weights, evaluated_at) in runs.items():  # each still owed an evaluation
        assert weights == close_to(expected[kind][0]) and evaluated_at[:4] == expected[kind][1][:4]
    assert steps[0] == (2, 5)
    for (value, reported), (stored_value, stored_steps) in zip(trials, expected["search"], strict=True):
        assert value == close_to(stored_value) and reported == stored_steps


def test_studies_of_optimize_go_on_from_their_checkpoints_and_paused_states(ranks):
    def body(rank):
        shorten_leases()
        return {name: make.optimized(rank, name) for name in ("optimized", "scheduled")}

    expected = unpack(2, ranks.folder)
    assert len(list(ranks.folder.glob("scheduled/*/.paused-*"))) >= 2
    results = ranks.agreed(body)
    for name, (scores, _) in results.items():
        assert dict(scores) == close_to(dict(expected[name]))
    assert results["optimized"][1][0] == (make.RATES[1], 5)
    assert [rate for rate, step in results["scheduled"][1] if step == 1] == [make.RATES[-1]]


def test_a_sweep_goes_on_from_its_paused_states(ranks):
    def body(rank):
        shorten_leases()
        return sweeps.agent(make.SWEEP)

    with tarfile.open(Path(make.__file__).with_name("sweep-2.tar.gz")) as archive:
        archive.extractall(ranks.folder, filter="data")
    assert ranks.agreed(body) == 0, ranks.output
    best = sweeps.study(ranks, "swept/study.log").best_trial
    steps = result_in(ranks.folder / "swept/run-0/trainer-0")["steps"]
    assert best.number == 0 and steps[0] > 1 and sorted(best.intermediate_values) == [10, 12, 16]
    assert result_in(ranks.folder / "swept")["loss"] == close_to(best.value)
