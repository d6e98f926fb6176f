"""`hf-ddp tune` from a good and from a poor rate, beside 24 trials of TPE under the scheduler.

python benchmarks/tune.py banking77 BANKING77_FOLDER
python benchmarks/tune.py imbalanced BANKING77_FOLDER
python benchmarks/tune.py lora MTS_DIALOG_TRAINING_CSV
python benchmarks/tune.py summaries MTS_DIALOG_TRAINING_CSV

More arguments choose among the searches `tpe`, `good` and `poor`.

A search's cost is that of the whole command, in trainings: its trials, its verdict and its final run. The advised
values are then trained on three other seeds, and scored on test rows that no search has seen.
"""

import json
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path

import shared
import torch
import tune_task

from hf_ddp_ext.search.study.describe import step_of
from hf_ddp_ext.search.study.storage import load_study

GOOD_RATES = {"banking77": 3e-4, "imbalanced": 3e-3, "lora": 3e-3, "summaries": 5e-4}
POOR_FACTOR = 1 / 30
SEEDS = (1, 2, 3)


@cache
def score_on_test_rows(name: str, data: str, flags: tuple[str, ...]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trainer, test = tune_task.train(name, data, [*flags, f"--output_dir={folder}"])
        return trainer.evaluate(test)[f"eval_{trainer.args.metric_for_best_model or 'loss'}"]


def report(label: str, words: list[str], rate: float, name: str, data: str, folder: Path) -> None:
    own = f"--learning_rate={rate:.2g}"
    script = [tune_task.__file__, name, data, own, f"--output_dir={folder}-model"]
    command = [sys.executable, "-m", "hf_ddp_ext", words[0], "--study-name=study", f"--study-dir={folder}", *words[1:]]
    seconds = shared.timed([[*command, *script]], folder.with_suffix(".log"))
    result = json.loads((folder / "result.json").read_text())
    trials = load_study(folder / "study.log", "study").trials
    search = sum(step_of(trial) or 0 for trial in trials) / tune_task.STEPS
    reruns = len(list(folder.glob("run-*-seed-*")))
    outcome = (result["verdict"] or {}).get("outcome")
    print(
        f"COST {name}, {label}: {search + reruns + 1:.1f} trainings ({search:.1f} in {len(trials)} trials, {reruns} "
        f"for the verdict {outcome}) and {seconds:.0f} s; it advises {result['values'] or own}",
        flush=True,
    )
    flags = [own, *(f"--{key}={value}" for key, value in result["values"].items())]
    scores = [score_on_test_rows(name, data, (*flags, f"--seed={seed}")) for seed in SEEDS]
    print(f"SCORE {name}, {label}: {statistics.mean(scores):.3f} +- {statistics.stdev(scores):.3f}", flush=True)


def main(name: str, data: str, *searches: str) -> None:
    torch.set_num_threads(1)
    good = GOOD_RATES[name]
    rates = {"distribution": "log_uniform_values", "min": good / 30, "max": good * 30}
    space = {"learning_rate": rates, "warmup_steps": {"values": [0, 9]}, "weight_decay": {"values": [0.0, 0.1]}}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "sweep.json")
        file.write_text(json.dumps({"method": "bayes", "run_cap": 24, "parameters": space}))
        for search in searches or ("tpe", "good", "poor"):
            words = ["sweep", "--scheduler=halving", "--seed=0", str(file)] if search == "tpe" else ["tune"]
            report(search, words, good * POOR_FACTOR if search == "poor" else good, name, data, Path(folder, search))


if __name__ == "__main__":
    main(*sys.argv[1:])
