"""What earlier releases stored still opens and resumes."""

import json
import tarfile
from pathlib import Path

import pytest

import sweeps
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


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_sweep_goes_on_from_its_paused_states(ranks, version):
    def body(rank):
        shorten_leases()
        return sweeps.agent([make.SWEEP[0], "--storage=swept/study.log", "--no-final-run", *make.SWEEP[1:]])

    with tarfile.open(Path(make.__file__).with_name(f"sweep-{version}.tar.gz")) as archive:
        archive.extractall(ranks.folder, filter="data")
    (ranks.folder / "swept/checkpoint-0").mkdir()  # or the script refuses a folder that is not empty
    (ranks.folder / "cache").mkdir()
    (ranks.folder / "cache/killed").touch()
    assert ranks.agreed(body) == 0, ranks.output
    best = sweeps.study(ranks, "swept/study.log").best_trial
    assert best.number == 0
    assert [path.name for path in ranks.folder.glob("cache/began-*")] == ["began-with-0.1"]


def test_a_tune_of_format_3_goes_on_and_repeats_the_runs_that_have_no_rows(ranks):
    with tarfile.open(Path(make.__file__).with_name("tune-3.tar.gz")) as archive:
        archive.extractall(ranks.folder, filter="data")
    stored = [(trial.params, trial.value) for trial in sweeps.study(ranks, "study.log", "tune").trials]
    output = sweeps.command(ranks, make.TUNE, 1)
    study = sweeps.study(ranks, "study.log", "tune")
    assert [(trial.params, trial.value) for trial in study.trials][: len(stored)] == stored
    assert "The baseline run on the script's own seed" in output
    assert sweeps.result_of(ranks, "train")["verdict"]["outcome"] == "better"
