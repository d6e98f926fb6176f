"""The jobs whose files are kept in this folder, to show that what an earlier release stored still opens.

`python tests/stored/make.py N` writes `format-N.tar.gz`, and refuses to overwrite it. `make.py N sweep` and
`make.py N tune` write `sweep-N.tar.gz` and `tune-N.tar.gz`. Format N was written with release 0.N of the package.
"""

import io
import json
import os
import signal
import socket
import sys
import tarfile
import tempfile
from pathlib import Path

import optuna

sys.path.insert(0, str(Path(__file__).parent.parent))

import toys
from commands import TRAINING, UNEDITED
from harness import Ranks, wait_for
from hf_ddp_ext import PruningCallback, cli, optimize
from hf_ddp_ext.environments import network

RATES = [0.002, 0.08, 0.03, 0.005]


def train(rank, kind, stop=None, resume=None):
    rows = toys.points([21, 7][rank], 100 * rank)
    data = {"cls": toys.with_loader(toys.loader(rows, shuffle=True))} if kind == "own" else {"train": toys.points(45)}
    callbacks = [toys.at_step(4, lambda: stop and os.kill(os.getpid(), stop))]
    settings = toys.EVALUATING | toys.SGD | {"max_steps": 9, "output_dir": kind}
    trainer = toys.trainer(toys.Regressor(dropout=0.3), callbacks=callbacks, **settings | data)
    trainer.train(resume)
    return toys.weights(trainer.model), [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]


def search(rank, stop=None, storage="study.log"):
    trials, steps = [], []

    def step(state, control):
        steps.append((trials[-1].number, state.global_step))
        if stop and rank == 1 and steps[-1] == (1, 5):
            os.kill(os.getpid(), stop)

    def space(trial):
        return {"per_device_train_batch_size": trial.suggest_categorical("size", [2, 5])} | toys.rate_space(trial)

    settings = toys.KEEPING_BEST | toys.SGD | {"max_steps": -1, "num_train_epochs": 2, "save_total_limit": 1}
    trainer = toys.searcher(
        lambda trial: trials.append(trial) or toys.Regressor(), callbacks=[toys.On(step_end=step)], **settings
    )
    options = {"sampler": optuna.samplers.RandomSampler(0), "pruner": optuna.pruners.NopPruner()}
    best = trainer.hyperparameter_search(space, max_trials=2, storage=storage, load_if_exists=True, **options)
    assert trainer.evaluate()["eval_loss"] == toys.close_to(best.objective)
    done = [trial for trial in toys.study_of(trainer).trials if trial.value is not None]
    return [[trial.value, sorted(trial.intermediate_values)] for trial in done], steps


def optimized(rank, name, stop=None, stored=True):
    """A study of `optimize`, with the scheduler if `name` is "scheduled". `stop` comes in its last trial."""
    steps, is_scheduled = [], name == "scheduled"
    rates = RATES if is_scheduled else RATES[:2]

    def objective(trial):
        rate = trial.suggest_categorical("rate", rates)

        def step(state, control):
            steps.append((rate, state.global_step))
            if stop and rank == 1 and steps[-1] == (rates[-1], 1 if is_scheduled else 5):
                os.kill(os.getpid(), stop)

        saving = {} if is_scheduled else {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 1}
        settings = toys.EVALUATING | saving | {"max_steps": 16, "learning_rate": rate, "output_dir": name}
        callbacks = [PruningCallback(trial, "eval_loss"), toys.On(step_end=step)]
        trainer = toys.trainer(toys.Regressor(dropout=0.3), callbacks=callbacks, **settings)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    options = {"storage": f"{name}.log" if stored else None, "scheduler": "halving" if is_scheduled else None}
    sampler = _InOrder(rates)
    study = optimize(objective, max_trials=len(rates), sampler=sampler, load_if_exists=True, **options)
    return sorted(
        [trial.params["rate"], trial.value] for trial in study.trials if trial.state.name == "COMPLETE"
    ), steps


class _InOrder(optuna.samplers.RandomSampler):
    def __init__(self, rates):
        super().__init__()
        self.rates = rates

    def sample_independent(self, study, trial, name, distribution):
        return self.rates[trial.number]


def on_another_host(job):
    """Keep this machine's name out of what the job stores."""

    def body(rank):
        socket.gethostname = network.machine = lambda: "another host"
        return job(rank)

    return body


def pack(path, folder, names):
    """Leave out the arguments' pickles, and whatever else tells of this machine."""
    with tarfile.open(path, "x:gz") as archive:
        for file in sorted(each for name in names for each in (Path(folder, name), *Path(folder, name).rglob("*"))):
            if file.is_file() and file.name not in ("training_args.bin", "hf_ddp_ext_report.json"):
                data = file.read_bytes()
                if file.suffix in (".log", ".json"):
                    data = data.replace(f"{folder}/".encode(), b"").replace(
                        f"{Path(__file__).parents[2]}/".encode(), b""
                    )
                entry = tarfile.TarInfo(file.relative_to(folder).as_posix())
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))


def main(version):
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as folder:

        def interrupt(job):
            assert all(Ranks(folder).launch(on_another_host(job)).codes)

        expected = {"search": Ranks(unbroken).agreed(lambda rank: search(rank, storage=None))[0]}
        interrupt(lambda rank: search(rank, signal.SIGKILL))
        for kind in ("own", "split"):
            expected[kind] = Ranks(unbroken).agreed(lambda rank, kind=kind: train(rank, kind))
            interrupt(lambda rank, kind=kind: train(rank, kind, signal.SIGTERM))
        for name in ("optimized", "scheduled"):
            expected[name] = Ranks(unbroken).agreed(lambda rank, name=name: optimized(rank, name, stored=False))[0]
            interrupt(lambda rank, name=name: optimized(rank, name, signal.SIGKILL))
        Path(folder, "expected.json").write_text(json.dumps(expected))
        names = ["expected.json", "study.log", "out", "own", "split"]
        names += ["optimized.log", "optimized", "scheduled.log", "scheduled"]
        pack(Path(__file__).with_name(f"format-{version}.tar.gz"), folder, names)


SWEEP = ["sweep", "--scheduler=halving", "sweep.json", UNEDITED, *TRAINING, "--max_steps=24", "--warmup_steps=8"]
SWEEP += ["--fault=kill", "--output_dir=swept"]


def make_sweep(version):
    """Its first trials pause, and its job is killed in the last."""
    parameters = {"learning_rate": {"values": [0.2, 0.01, 0.1]}, "width": {"value": 5}, "tags": {"value": ["a", "b"]}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sweep.json").write_text(json.dumps({"method": "grid", "parameters": parameters}))
        Path(folder, "cache").mkdir()
        for marker in ("killed", "cache/killed"):  # or the script would kill its own trial
            Path(folder, marker).touch()

        def arm(processes):
            wait_for(lambda: list(Path(folder).glob("swept/run-1/**/.paused-*")))
            wait_for(Path(folder, "swept/run-2").exists)
            for process in processes:
                os.kill(process.pid, signal.SIGKILL)

        assert all(Ranks(folder).launch(on_another_host(lambda rank: cli.main(SWEEP)), meanwhile=arm).codes)
        pack(Path(__file__).with_name(f"sweep-{version}.tar.gz"), folder, ["sweep.json", "killed", "swept"])


TUNE = ["tune", "--storage=study.log", "train.py"]
TUNED = """
import toys
from transformers import Trainer, TrainingArguments
RATE = 0.002
args = TrainingArguments(**toys.DEFAULTS | toys.SGD | {"use_cpu": True, "max_steps": 32, "learning_rate": RATE})
Trainer(toys.Regressor(), args, train_dataset=toys.points(32), eval_dataset=toys.points(32, 500)).train()
"""


def make_tune(version):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TUNED)
        assert Ranks(folder).run(on_another_host(lambda rank: cli.main(TUNE)), 1) == [0]
        pack(Path(__file__).with_name(f"tune-{version}.tar.gz"), folder, ["train.py", "study.log"])


if __name__ == "__main__":
    {"sweep": make_sweep, "tune": make_tune, "": main}["".join(sys.argv[2:])](sys.argv[1])
