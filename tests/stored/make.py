"""The jobs whose files are kept in this folder, to show that what an earlier release stored still opens.

`format-1.tar.gz` holds what `python tests/stored/make.py` wrote with the package at commit 794a2f8. The script
refuses to overwrite it.
"""

import json
import os
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import optuna

sys.path.insert(0, str(Path(__file__).parent.parent))

import toys
from harness import Ranks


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


def main():
    with tempfile.TemporaryDirectory() as unbroken, tempfile.TemporaryDirectory() as folder:
        expected = {"search": Ranks(unbroken).agreed(lambda rank: search(rank, storage=None))[0]}
        Ranks(folder).launch(lambda rank: search(rank, signal.SIGKILL))
        for kind in ("own", "split"):
            expected[kind] = Ranks(unbroken).agreed(lambda rank, kind=kind: train(rank, kind))
            Ranks(folder).launch(lambda rank, kind=kind: train(rank, kind, signal.SIGTERM))
        Path(folder, "expected.json").write_text(json.dumps(expected))
        with tarfile.open(Path(__file__).with_name("format-1.tar.gz"), "x:gz") as archive:
            for name in ("expected.json", "study.log", "out/run-0", "out/run-1", "own", "split"):
                archive.add(
                    Path(folder, name), name, filter=lambda each: None if "training_args" in each.name else each
                )


if __name__ == "__main__":
    main()
