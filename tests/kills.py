"""A search on four ranks of which one is killed again and again, against the same search undisturbed.

python tests/kills.py [--every SECONDS] [--seed N]

It takes several minutes, and is not part of the test suite. Steps are slowed by sleeping, so that kills fall inside
trials.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna

from hf_ddp_ext.search.study.storage import journal

RATES = [0.001 * 1.2**n for n in range(30)]
STEPS, SAVE_EVERY, RANKS = 50, 10, 4


def work(pause):
    import toys

    def note(state, control):
        with open("steps", "a") as file:
            print(os.getpid(), trainer.args.learning_rate, state.global_step, file=file)
        time.sleep(pause)

    settings = {"max_steps": STEPS, "eval_steps": 25, "save_strategy": "steps", "save_steps": SAVE_EVERY}
    trainer = toys.searcher(lambda: toys.Regressor(dropout=0.2), callbacks=[toys.On(step_end=note)], **settings)
    trainer.hyperparameter_search(
        toys.rate_space,
        n_trials=None,
        max_trials=len(RATES),
        ranks_per_trial=1,
        pruner=optuna.pruners.NopPruner(),
        storage="study.log",
        load_if_exists=True,
    )


def steps_in(folder):
    path = folder / "steps"
    return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []


def search(folder, every, draw):
    study = optuna.create_study(study_name="search", storage=journal(folder / "study.log"))
    for rate in RATES:
        study.enqueue_trial({"learning_rate": rate})
    launch = ["-m", "hf_ddp_ext", "launch", f"--nproc-per-node={RANKS}", "--max-restarts=50"]
    command = [sys.executable, *launch, str(Path(__file__).resolve()), f"--work={0.3 if every else 0}"]
    kills, dead, began = collections.Counter(), set(), None
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as job:
        while every and job.poll() is None:
            time.sleep(0.1)
            last = {pid: (rate, int(step)) for pid, rate, step in steps_in(folder) if pid not in dead}
            began = began or (time.monotonic() if last else None)
            targets = [pid for pid, (rate, step) in last.items() if kills[rate] < 2 and step < STEPS]
            if targets and time.monotonic() - began >= every:
                pid = draw.choice(targets)
                os.kill(int(pid), signal.SIGKILL)
                kills[last[pid][0]] += 1
                dead, began = dead | set(last), None
    assert job.returncode == 0, (folder / "log").read_text()[-4000:]
    complete = [trial for trial in study.trials if trial.state.name == "COMPLETE"]
    return sorted((trial.params["learning_rate"], trial.value) for trial in complete), kills.total()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=float, default=20, help="seconds of training between kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=float, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work is not None:
        work(options.work)
        sys.exit()
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as disturbed:
        expected, _ = search(Path(calm), 0, None)
        found, kills = search(Path(disturbed), options.every, random.Random(options.seed))
        steps = [step[1:] for step in steps_in(Path(disturbed))]
    assert kills and len(expected) == len(RATES) and found == expected, set(found) ^ set(expected)
    twice = len(steps) - len(set(steps))
    print(f"{kills} kills. All {len(found)} scores are equal. {twice} of {len(set(steps))} steps were trained twice.")
