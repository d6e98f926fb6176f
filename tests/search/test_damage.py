"""A full disk, half a line in a journal and a damaged checkpoint cost no setting, and change no score."""

import errno
import json
import os
import sys
import threading
from pathlib import Path

import optuna
import pytest
import torch.distributed as dist
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from safetensors import SafetensorError

import damage
import toys
from hf_ddp_ext import PruningCallback, cli, optimize
from hf_ddp_ext.search.study import journal_file, recovery
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.trainer.checkpoint import checkpoints
from hf_ddp_ext.trainer.checkpoint.checkpoint_files import LIST_FILE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX limits")
SAVING = {"save_strategy": "steps", "save_steps": 2}
RATES = [0.002, 0.08, 0.03]


def plain_storage(path):
    return JournalStorage(JournalFileBackend(str(path)))


def plain_trials(path):
    return optuna.load_study(study_name="search", storage=plain_storage(path)).trials


def grid():
    return optuna.samplers.GridSampler({"learning_rate": RATES}, seed=0)


def scores(trials):
    return {trial.params["learning_rate"]: trial.value for trial in trials if trial.state.name == "COMPLETE"}


def limit_files_to(size):
    """Let this process's writes stop at that size, part of the way through, as on a full disk. None lifts the limit."""
    import resource

    resource.setrlimit(
        resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY if size is None else size, resource.RLIM_INFINITY)
    )


def test_a_journal_with_cut_lines_opens_with_every_whole_record_and_is_mended(tmp_path, capsys):
    path = tmp_path / "study.log"
    study = optuna.create_study(study_name="search", storage=plain_storage(path))
    study.set_user_attr("looks like a record", {"op_code": 4})
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), 2)
    trials, lines = study.trials, path.read_bytes().splitlines(keepends=True)
    damages = [b"".join(lines[1][:length] + line for line in lines) for length in range(1, len(lines[1]) - 1, 3)]
    damages += [b"".join(lines).replace(b"\n", b""), b"".join([*lines, lines[1][:20], lines[1][:5]])]
    for damaged in [b"".join(lines).replace(b"\n", b"", 3), *damages]:
        path.write_bytes(damaged)
        if damaged.endswith(b"\n"):
            assert optuna.load_study(study_name="search", storage=journal_file.read_only(path)).trials == trials
            assert path.read_bytes() == damaged
        journal_file.journal(path)
        assert plain_trials(path) == trials
    path.write_bytes(damages[5])
    assert cli.main(["study", "status", str(path)]) == 0
    assert "2 complete" in capsys.readouterr().out


def test_a_search_outlasts_a_full_disk_and_another_workers_half_line(ranks):
    def body(rank, name):
        path = Path(name)

        def objective(trial):
            if trial.number == 0:
                path.write_bytes(path.read_bytes() + b'{"op_code":3,"wor')
            if trial.number == 1:
                limit_files_to(path.stat().st_size + 30)
                threading.Timer(0.5, limit_files_to, [None]).start()
            return trial.suggest_float("learning_rate", 0, 1)

        optimize(
            objective, sampler=grid(), study_name="search", storage=name if "path" in name else plain_storage(path)
        )
        return scores(plain_trials(path))

    results = ranks.agreed(lambda rank: [body(rank, name) for name in ("path.log", "object.log")], 1)
    assert results == [dict(zip(RATES, RATES, strict=True))] * 2
    assert ranks.output.count("is full. Waiting") == 2


def test_a_disk_that_stays_too_full_for_the_study_uses_up_no_try(ranks):
    def body(rank):
        journal_file._FULL_DISK_PATIENCE_S = 0.2

        def search(is_full):
            def objective(trial):
                rate = trial.suggest_float("learning_rate", 0, 1)
                if is_full and rank == 0:
                    limit_files_to(Path("study.log").stat().st_size + 30)
                trial.report(rate, 0)
                return rate

            return optimize(objective, sampler=grid(), storage="study.log", load_if_exists=True, catch=Exception)

        for _ in range(recovery.MOST_TRIES):
            with pytest.raises(OSError, match=r"study\.log is full"):
                search(True)
            limit_files_to(None)
            assert all(json.loads(line) for line in Path("study.log").read_text().splitlines())
        return scores(search(False).trials), [path.name for path in Path().glob(".study*")]

    assert ranks.agreed(body) == (dict(zip(RATES, RATES, strict=True)), [])


@pytest.mark.slow
def test_a_full_disk_in_a_checkpoint_or_a_pause_interrupts_the_search(ranks):
    def search(name, error=None, **options):
        class Full(toys.Trainer):
            def _save_rng_state(self, output_dir):
                if error and self.args.learning_rate == RATES[1]:
                    toys.fail(error)
                super()._save_rng_state(output_dir)

        def objective(trial):
            callbacks = [PruningCallback(trial, "eval_loss")]
            trainer = toys.trainer(cls=Full, callbacks=callbacks, **toys.rate_space(trial) | settings)
            trainer.train()
            return trainer.evaluate()["eval_loss"]

        settings = toys.EVALUATING | SAVING | {"output_dir": name, "save_steps": 9 if "scheduler" in options else 4}
        options |= {"sampler": grid(), "pruner": optuna.pruners.NopPruner(), "catch": Exception}
        options |= {"storage": f"{name}.log", "load_if_exists": True}
        if name.startswith("optimize"):
            return optimize(objective, **options).trials
        trainer = toys.searcher(cls=Full, **settings)
        trainer.hyperparameter_search(toys.rate_space, n_trials=None, **options)
        return toys.study_of(trainer).trials

    def body(rank):
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        quota = SafetensorError("Error while serializing: I/O error: Disk quota exceeded (os error 122)")
        for name, error, options in [
            ("search", full, {}),
            ("search-paused", full, {"scheduler": "halving"}),
            ("optimize", quota, {"ranks_per_trial": 1}),
        ]:
            with pytest.raises(OSError, match="No space left"):
                search(name, error, **options)
            trials = search(name, **options)
            assert scores(trials) == toys.close_to(scores(search(f"{name}-unbroken", **options)))
            assert RATES[1] in scores(trials)
            failed = [trial for trial in trials if trial.state.name == "FAIL"]
            assert failed and all(trial.user_attrs["failure"].startswith("Interrupted") for trial in failed)
            assert not any(TrialRecord.of(trial).deaths for trial in trials)

    ranks.run(body, deadline=180)
    assert toys.fired_at(ranks.folder)


def test_each_damaged_file_of_a_checkpoint_is_noticed(ranks):
    def body(rank):
        from peft import LoraConfig, get_peft_model

        class InShards(toys.Trainer):
            def _save(self, output_dir, state_dict=None):
                self.model.save_pretrained(output_dir, max_shard_size=9000)

        adapted = get_peft_model(toys.classifier(), LoraConfig(r=2, target_modules=["query"]), adapter_name="named")
        adapted.classifier.requires_grad_(True)
        text = {"train": toys.sentences(24)}
        kinds = {
            "plain": {},
            "stock": {"stock": True},
            "only": {"save_only_model": True},
            "shards": text | {"model": toys.classifier(), "cls": InShards},
            "adapter": text | {"model": adapted},
        }
        for name, changes in kinds.items():
            toys.trainer(output_dir=name, max_steps=4, **SAVING | changes).train()
            dist.barrier()
            assert checkpoints.is_whole(f"{name}/checkpoint-4")
        return {name: damage.files_that_go_unnoticed(name) for name in kinds}

    unnoticed = ranks.agreed(body, 3, deadline=180)
    # Stock's checkpoints have no list of their files. They resume without these, as they do in stock.
    assert unnoticed.pop("stock") == {"optimizer.pt", "rng_state_0.pth", "rng_state_1.pth", "rng_state_2.pth"}
    assert not any(unnoticed.values())


def test_a_damaged_checkpoint_gives_way_and_the_run_equals_an_unbroken_one(ranks):
    def body(rank):
        def run(folder, resume):
            steps = []
            spy = toys.On(step_end=lambda state, _: steps.append(state.global_step))
            settings = toys.KEEPING_BEST | {"output_dir": folder, "metric_for_best_model": "loss"}
            # The first checkpoint is the best, since the loss falls.
            trainer = toys.trainer(toys.Regressor(dropout=0.3), callbacks=[spy], greater_is_better=True, **settings)
            trainer.train(resume)
            return steps[:1], toys.weights(trainer.model), trainer.state.log_history[-2]["eval_loss"]

        def remove(*names):
            dist.barrier()
            for name in names if rank == 0 else ():
                Path(name).unlink()
            dist.barrier()

        _, *unbroken = run("out", None)
        for names, first_step in [
            (["out/checkpoint-6/scheduler.pt"], 5),
            (["out/checkpoint-6/rng_state_1.pth", "out/checkpoint-4/trainer_state.json"], 3),
            ([f"out/checkpoint-{step}/model.safetensors" for step in (2, 4, 6)], 1),
        ]:
            remove(*names)
            assert run("out", True) == ([first_step], *unbroken)
        remove(*[f"out/checkpoint-{step}/optimizer.pt" for step in (2, 4, 6)])
        with pytest.raises(ValueError, match="would overwrite the weights"):
            run("out", True)
        assert run("out", "out/checkpoint-2")[:2] == ([3], unbroken[0])
        remove("out/checkpoint-2/model.safetensors")  # the later ones are whole, but name it as the best
        with pytest.raises(ValueError, match="would overwrite the weights"):
            run("out", True)

    ranks.run(body)
    assert "scheduler.pt is missing or cut short" in ranks.output


def test_hosts_with_their_own_disks_agree_to_give_up_a_checkpoint(ranks):
    def body(rank):
        def run(resume):
            steps = []
            spy = toys.On(step_end=lambda state, _: steps.append(state.global_step))
            trainer = toys.trainer(callbacks=[spy], output_dir=f"host-{rank}", save_on_each_node=True, **SAVING)
            trainer.train(resume)
            return steps, toys.weights(trainer.model)

        _, unbroken = run(None)
        Path(f"host-{rank}/checkpoint-4", LIST_FILE).unlink()
        if rank == 2:
            os.truncate("host-2/checkpoint-6/optimizer.pt", 100)
        assert run(True) == ([5, 6], unbroken)

    ranks.run(body, 3, env={"LOCAL_RANK": "0"})


def test_a_damaged_paused_state_is_trained_again(ranks):
    def body(rank):
        def search(name):
            def cut(state, control):
                for path in Path("out").glob(f"*/.paused-*/*/{name}") if rank == 0 else ():
                    toys.fire()
                    os.truncate(path, 20)

            trainer = toys.searcher(lambda: toys.Regressor(dropout=0.3), callbacks=[toys.On(step_end=cut)])
            trainer.hyperparameter_search(toys.rate_space, n_trials=3, sampler=grid(), scheduler="halving")
            return scores(toys.study_of(trainer).trials)

        assert search("scheduler.pt") == search("no file")

    ranks.run(body)
    assert toys.fired_at(ranks.folder) and "is passed over" in ranks.output


def test_a_resumed_search_trains_again_and_returns_a_best_run_whose_weights_are_gone(ranks):
    def body(rank):
        def search(name, stop=False):
            def step(state, control):
                steps.append(state.global_step)
                if stop and state.global_step == 5:
                    toys.fail(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))

            steps = []
            settings = toys.KEEPING_BEST | {"output_dir": name, "callbacks": [toys.On(step_end=step)]}
            trainer = toys.searcher(lambda: toys.Regressor(dropout=0.3), **settings)
            options = {"storage": f"{name}.log", "load_if_exists": True, "max_trials": 1, "sampler": grid()}
            best = trainer.hyperparameter_search(toys.rate_space, **options)
            return best.objective, best.hyperparameters, steps[:1]

        def cut(name):
            dist.barrier()
            for path in Path("out").glob(f"*/checkpoint-*/{name}") if rank == 0 else ():
                os.truncate(path, 20)
            dist.barrier()

        unbroken = search("unbroken")
        with pytest.raises(OSError, match="No space left"):
            search("out", stop=True)
        cut("optimizer.pt")
        assert search("out") == unbroken
        cut("model.safetensors")
        assert search("out") == (*unbroken[:2], [])

    ranks.run(body)
    assert toys.fired_at(ranks.folder) and "optimizer.pt is missing or cut short" in ranks.output
