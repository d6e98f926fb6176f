"""Sweeps whose trials, agents and whole jobs are killed at random moments. Each seed makes five kills.

python tests/sweep_kills.py [SEED ...] [--count N] [--first N]
"""

import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import psutil

import sweeps
import toys
from harness import Ranks, wait_for
from hf_ddp_ext.search.study import journal_file
from seeded import run_seeds

KILLS = 5
RATES = [0.01 * number for number in range(1, 7)]
SCRIPT = f"""
SETTINGS |= {{"max_steps": 8, "save_strategy": "steps", "save_steps": 2}}
{sweeps.BUILD}
trainer.add_callback(toys.On(step_begin=lambda *_: (Path(f"cache/{{os.getpid()}}.log").touch(), time.sleep(0.03))))
trainer.train()
trainer.save_metrics("final", trainer.evaluate())
"""


def draw(seed):
    choose = random.Random(seed)
    flags = [f"--ranks-per-trial={choose.choice([1, 2])}", *choose.choice([[], [], ["--scheduler=halving"]])]
    return flags, [(choose.choice(["trial", "agent", "all"]), choose.uniform(0, 0.7)) for _ in range(KILLS)]


def finished(ranks):
    return {each.number: each.value for each in sweeps.trials(ranks) if each.state.name in ("COMPLETE", "PRUNED")}


def check(seed, folder):
    flags, kills = draw(seed)
    ranks = Ranks(folder)
    sweeps.write(ranks, SCRIPT)
    (ranks.folder / "sweep.yaml").write_text(sweeps.grid({"learning_rate": RATES}))
    words = ["sweep", "--no-final-run", *flags, "sweep.yaml", "train.py"]
    fired, before = [], {}

    def trial_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            pids = [int(path.stem) for path in Path(folder).glob("cache/[0-9]*.log")]
            return [each for each in map(psutil.Process, filter(psutil.pid_exists, pids)) if each.cwd() == str(folder)]
        return []

    def strike(agents):
        def is_over():
            return not any(psutil.pid_exists(each.pid) for each in agents)

        while kills:
            target, delay = kills[0]
            wait_for(lambda: trial_processes() or is_over())
            if is_over():
                return
            time.sleep(delay)
            victims = {"trial": trial_processes()[-1:], "agent": [agents[len(kills) % 2]], "all": agents}[target]
            for victim in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            fired.extend([kills.pop(0)] if victims else [])
            if target != "trial":
                return

    def agent(rank):
        journal_file._STALE_LOCK_S = 1  # a kill often falls into a write
        return sweeps.agent(words)

    while True:
        count = len(fired)
        outcome = ranks.launch(agent, meanwhile=strike, deadline=200)
        wait_for(lambda: not sweeps.processes_in(ranks.folder), 20)
        assert before.items() <= finished(ranks).items(), "Error: a finished trial was lost"
        before = finished(ranks)
        if len(fired) == count:
            break
    assert fired and outcome.results == [0, 0], outcome.output
    assert not (ranks.folder / "out").exists(), "Error: a killed trial has left files"
    ended = [each for each in sweeps.trials(ranks) if "It runs again" not in each.user_attrs.get("failure", "")]
    lost = [each for each in ended if each.number not in before]
    assert {each.params["learning_rate"] for each in ended if each.params} == set(RATES), outcome.output
    assert len(lost) <= len(fired) and all(each.state.is_finished() for each in lost), outcome.output
    scores = sorted((each.params["learning_rate"], each.value) for each in ended if each.state.name == "COMPLETE")
    assert dict(scores) == unbroken_scores(dict(scores)), "Error: a score differs from that of an unbroken run"
    print(f"seed {seed}: {len(fired)} kills")


def unbroken_scores(rates):
    """Stock Trainer in one process, with the same global batch."""

    def body(rank):
        losses = {}
        for rate in rates:
            trainer = toys.trainer(
                stock=True,
                train=toys.points(32),
                max_steps=8,
                learning_rate=rate,
                per_device_train_batch_size=8,
                **toys.SGD,
            )
            trainer.train()
            losses[rate] = trainer.evaluate()["eval_loss"]
        return losses

    with tempfile.TemporaryDirectory() as folder:
        return toys.close_to(Ranks(folder).agreed(body, 1))


if __name__ == "__main__":
    run_seeds(sys.modules[__name__], 40)
