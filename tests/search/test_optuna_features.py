"""Parts of Optuna that meet the scheduler, the shared trial or the journal."""

import inspect
from pathlib import Path

import optuna
import pytest
from optuna import samplers
from optuna.artifacts import FileSystemArtifactStore, get_all_artifact_meta, upload_artifact

import toys
from hf_ddp_ext import optimize
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.study import journal_file


@pytest.mark.parametrize(
    "sampler",
    [samplers.GPSampler, samplers.CmaEsSampler, lambda: samplers.PartialFixedSampler({}, samplers.NSGAIISampler())],
)
def test_a_sampler_that_would_learn_nothing_under_the_scheduler_is_refused(sampler):
    with pytest.raises(ValueError, match="learns only from complete trials"):
        Options.parse("optimize()", 1, {"scheduler": "halving", "study": optuna.create_study(sampler=sampler())})


@pytest.mark.slow
def test_cma_es_learns_from_the_schedulers_pruned_trials(ranks):
    def space(trial):
        return toys.rate_space(trial) | {"weight_decay": trial.suggest_float("weight_decay", 0, 0.1)}

    def body(rank):
        trainer = toys.searcher()
        sampler = samplers.CmaEsSampler(consider_pruned_trials=True, seed=0)
        trainer.hyperparameter_search(space, n_trials=36, scheduler="halving", sampler=sampler)
        return toys.study_of(trainer).trials[-1].system_attrs["cma:generation"]

    assert ranks.agreed(body, 1) >= 1


def test_any_rank_can_upload_an_artifact(ranks):
    def body(rank):
        def objective(trial):
            Path(f"plot-{rank}.txt").write_text("a plot")
            upload_artifact(artifact_store=store, file_path=f"plot-{rank}.txt", study_or_trial=trial)
            assert f"plot-{rank}.txt" in [each.filename for each in get_all_artifact_meta(trial)]
            return 0.0

        store = FileSystemArtifactStore(".")
        study = optimize(objective, 1, storage="study.log")
        return sorted(each.filename for each in get_all_artifact_meta(study.trials[0], storage=study._storage))

    assert ranks.agreed(body) == ["plot-0.txt", "plot-1.txt"]


def test_another_writers_lock_is_broken_no_sooner_than_optuna_would(tmp_path):
    optunas = inspect.signature(optuna.storages.journal.JournalFileOpenLock).parameters["grace_period"].default
    assert journal_file.journal(tmp_path / "study.log")._backend._lock.grace_period >= optunas
