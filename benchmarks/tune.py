"""`hf-ddp tune` from a good and from a poor rate, beside 24 trials of TPE with successive halving.

python benchmarks/tune.py banking77 BANKING77_FOLDER
python benchmarks/tune.py lora MTS_DIALOG_TRAINING_CSV
python benchmarks/tune.py summaries MTS_DIALOG_TRAINING_CSV

More arguments choose among the searches `tpe`, `good` and `poor`.

Each search runs on one core, and its cost is that of its trials, without the start-up. Each winner is then trained on
three other seeds, and scored on test rows that no search has seen.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import shared
import torch
import tune_task

from hf_ddp_ext.runner.sweep.record import SweepRecord
from hf_ddp_ext.search.study.describe import step_of
from hf_ddp_ext.search.study.results import verdict_of
from hf_ddp_ext.search.study.storage import load_study

GOOD_RATES = {"banking77": 3e-4, "lora": 3e-3, "summaries": 5e-4}
POOR_FACTOR = 1 / 30
SEEDS = (1, 2, 3)


def report(label: str, words: list[str], rate: float, name: str, data: str, folder: Path) -> None:
    storage = folder / "study.log"
    folder.mkdir()
    script = [tune_task.__file__, name, data, f"--learning_rate={rate:.2g}", f"--output_dir={folder}"]
    command = [sys.executable, "-m", "hf_ddp_ext", words[0], "--study-name=study", *words[1:], *script]
    whole = shared.timed([command], folder.with_suffix(".log"))
    study = load_study(storage, "study")
    trials = study.trials
    steps = sum(step_of(trial) or 0 for trial in trials)
    seconds = (max(trial.datetime_complete for trial in trials) - trials[0].datetime_start).total_seconds()
    verdict = verdict_of(study)
    runs = sum(map(len, SweepRecord.of(study).checks.values()))
    ending = f", and {runs * tune_task.STEPS} steps for the verdict {verdict['outcome']!r}" if verdict else ""
    losses = []
    for seed in SEEDS:
        flags = [f"--{key}={value}" for key, value in (study.best_params | {"seed": seed}).items()]
        trainer, test = tune_task.train(name, data, [*flags, f"--output_dir={folder}"])
        losses.append(trainer.evaluate(test)["eval_loss"])
    print(
        f"RESULT {name}, {label}: rate {study.best_params['learning_rate']:.2g}, test loss "
        f"{statistics.mean(losses):.3f} +- {statistics.stdev(losses):.3f}; {len(trials)} trials, {steps} steps and "
        f"{seconds:.0f} s{ending}; the whole command took {whole:.0f} s",
        flush=True,
    )


def main(name: str, data: str, *searches: str) -> None:
    torch.set_num_threads(1)
    good = GOOD_RATES[name]
    rates = {"distribution": "log_uniform_values", "min": good / 30, "max": good * 30}
    space = {"learning_rate": rates, "warmup_steps": {"values": [0, 3]}, "weight_decay": {"values": [0.0, 0.1]}}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.json")
        file.write_text(json.dumps({"method": "bayes", "run_cap": 24, "parameters": space}))
        for search in searches or ("tpe", "good", "poor"):
            words = ["sweep", "--scheduler=halving", "--seed=0", str(file)] if search == "tpe" else ["tune"]
            report(search, words, good * POOR_FACTOR if search == "poor" else good, name, data, Path(folder, search))


if __name__ == "__main__":
    main(*sys.argv[1:])
