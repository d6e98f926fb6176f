"""Injects faults into a job of three ranks, and checks what the user is left with.

python tests/faults.py --count 200 --seed 0
"""

import argparse
import ctypes
import faulthandler
import functools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import toys
from harness import Hung, Ranks
from hf_ddp_ext.monitor.report import FILE_NAME
from hf_ddp_ext.trainer.checkpoints import step_of

HANG_TIMEOUT_S = 4
STEPS = 12
PHASES = ["data", "forward", "backward", "callback", "evaluation", "metrics", "saving"]


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def crash():
    faulthandler.disable()
    ctypes.string_at(0)


# What to do, and the kinds of report that are right for it.
FAULTS = {
    "exception": (lambda: toys.fail(ValueError("injected")), ["exception"]),
    "out of memory": (lambda: toys.fail(torch.OutOfMemoryError("CUDA out of memory.")), ["exception"]),
    "sleep": (lambda: time.sleep(600), ["hang"]),
    "held GIL": (hold_the_gil, ["hang"]),
    "SIGSTOP": (lambda: os.kill(os.getpid(), signal.SIGSTOP), ["hang"]),
    "SIGKILL": (lambda: os.kill(os.getpid(), signal.SIGKILL), ["vanished"]),
    "SIGTERM": (lambda: os.kill(os.getpid(), signal.SIGTERM), []),
    "segfault": (crash, ["vanished"]),
    "early exit": (lambda: sys.exit(0), ["exit"]),
}


def train(rank, fault=None, resume=None, **changes):
    """`fault` is (kind, rank, phase, step). It fires in that phase, at that step or the first chance after it."""

    def visit(phase):
        if (
            fault
            and fault[1:3] == (rank, phase)
            and trainer.state.global_step >= fault[3]
            and not Path("fired").exists()
        ):
            toys.fire()
            FAULTS[fault[0]][0]()

    def spy(hidden, row):
        visit("forward" if hidden.requires_grad else "evaluation")
        if hidden.requires_grad:
            hidden.register_hook(lambda gradient: visit("backward"))

    class Saving(toys.Trainer):
        def _save_rng_state(self, output_dir):
            visit("saving")
            super()._save_rng_state(output_dir)

    options = {
        "compute_metrics": lambda _: visit("metrics") or {},
        "data_collator": lambda rows: visit("data") or toys.collate(rows),
    }
    settings = toys.KEEPING_BEST | {"max_steps": STEPS, "save_total_limit": 2}
    settings |= {} if changes.get("stock") else {"ddp_hang_timeout": HANG_TIMEOUT_S}
    settings |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.2}}
    callbacks = [toys.On(step_end=lambda *_: visit("callback"))]
    model = toys.Regressor(spy=spy, dropout=0.2)
    trainer = toys.trainer(
        model, Saving, callbacks, options=options, evaluation=toys.points(30, 500), **settings | changes
    )
    trainer.train(resume_from_checkpoint=resume)
    return toys.weights(model), trainer.state.best_metric, trainer.optimizer.param_groups[0]["lr"]


def try_fault(ranks, fault, expected, agent):
    """Raises AssertionError for a hang, a wrongly blamed rank or a lost checkpoint. Returns the outcome."""
    kind, culprit, _, step = fault
    outcome = ranks.launch(lambda rank: train(rank, fault), 3, deadline=60, agent=agent)
    context = f"{fault}, agent={agent}, exit codes {outcome.codes}:\n{outcome.output[-5000:]}"
    assert (ranks.folder / "fired").exists(), context
    path = ranks.folder / "out" / FILE_NAME
    if kind == "SIGTERM":
        assert outcome.codes == [143] * 3 and not path.exists(), context
    else:
        assert all(code for rank, code in enumerate(outcome.codes) if rank != culprit), context
        assert path.exists(), context
        report = json.loads(path.read_text())
        assert report["rank"] == culprit and report["kind"] in FAULTS[kind][1], f"{report} for {context}"
        assert outcome.output.count("why the job ended") == 1, context
    saved = [step_of(folder) for folder in (ranks.folder / "out").glob("checkpoint-*")]
    assert None not in saved and max(saved) >= step - 2, f"checkpoints {saved} after {context}"
    assert ranks.agreed(lambda rank: train(rank, resume=True), 3) == expected, f"resuming differs after {context}"
    return outcome


@functools.cache
def unbroken(backend="gloo"):
    with tempfile.TemporaryDirectory() as folder:
        (ranks := Ranks(folder)).use(backend)
        return ranks.agreed(train, 3)


def draw(count, seed):
    chance = random.Random(seed)
    kinds = [list(FAULTS)[index % len(FAULTS)] for index in range(count)]
    return [
        ((kind, chance.randrange(3), chance.choice(PHASES), chance.randint(3, 8)), chance.random() < 0.5)
        for kind in kinds
    ]


def show_stock():
    for kind in FAULTS:
        with tempfile.TemporaryDirectory() as folder:
            body = functools.partial(train, fault=(kind, 1, "callback", 5), stock=True)
            try:
                outcome = Ranks(folder).launch(body, 3, deadline=30, agent=True)
                print(f"{kind:14} exit codes {outcome.codes} after {outcome.ended - toys.fired_at(folder):.1f} s")
            except Hung:
                print(f"{kind:14} silent, and still running after 30 s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="jobs at a time")
    parser.add_argument("--stock", action="store_true", help="show what stock Trainer does with each kind of fault")
    options = parser.parse_args()
    if options.stock:
        return show_stock()
    expected, seconds, failures = unbroken(), defaultdict(list), []

    def one(case):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = try_fault(Ranks(folder), case[0], expected, case[1])
                seconds[case[0][0]].append(outcome.ended - toys.fired_at(folder))
            except AssertionError as error:
                failures.append(error)
                print(f"FAILED: {error}", flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, draw(options.count, options.seed)))
    print(f"Seconds from the fault until no process is left, with ddp_hang_timeout={HANG_TIMEOUT_S}:")
    for kind, values in seconds.items():
        print(
            f"  {kind:14}{len(values):4} faults   median {statistics.median(values):4.1f}   longest {max(values):4.1f}"
        )
    print(f"{options.count - len(failures)} passed, {len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    import faults  # so that the ranks find these functions by name

    faults.main()
