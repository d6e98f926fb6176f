"""Injects faults into a job of three ranks, and checks what the user is left with.

python tests/faults.py --count 200 --seed 0 [--backend strict] [--strategy fsdp2] [--job search]
"""

import argparse
import ctypes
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

import optuna
import torch

import sharding
import toys
from harness import Hung, Ranks, wait_for
from hf_ddp_ext import optimize
from hf_ddp_ext.monitor.report import FILE_NAME
from hf_ddp_ext.trainer.checkpoint.checkpoints import step_of

HANG_TIMEOUT_S = 4
STEPS = 12
RATES = [0.01, 0.03, 0.05]
PHASES = ["data", "forward", "backward", "callback", "evaluation", "metrics", "saving"]


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def crash():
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
    "Ctrl-C": (lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(1), ["exception"]),
    "sleep, stderr closed": (lambda: time.sleep(600), ["hang"]),
}


def build(rank, fault, strategy="ddp", for_search=False, **changes):
    """`fault` is (kind, rank, phase, step). It fires in that phase, at that step or the first chance after it."""
    if fault and "stderr closed" in fault[0]:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)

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
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.2}}
    settings |= sharding.settings(strategy) or plateau
    callbacks = [toys.On(step_end=lambda *_: visit("callback"))]
    model_init = lambda: toys.Regressor(spy=spy, dropout=0.2)  # noqa: E731
    data = {"options": options, "evaluation": toys.points(30, 500)}
    trainer = toys.trainer(model_init if for_search else model_init(), Saving, callbacks, **data | settings | changes)
    return trainer


def train(rank, fault=None, resume=None, **changes):
    trainer = build(rank, fault, **changes)
    trainer.train(resume_from_checkpoint=resume)
    state, rate = trainer.state, trainer.optimizer.param_groups[0]["lr"]
    trainer.compute_metrics = None
    return trainer.predict(toys.points(9)).predictions.tolist(), state.best_metric, rate


def search(rank, fault, job, size):
    """Return the score of each rate."""
    options = {"storage": "study.log", "load_if_exists": True, "ranks_per_trial": size, "catch": ValueError}
    options |= {"sampler": optuna.samplers.GridSampler({"rate": RATES}, seed=0), "pruner": optuna.pruners.NopPruner()}
    # Nobody waits for a rank that is stuck in a trial of its own.
    options |= {"trial_timeout": 20} if fault and fault[0].startswith("sleep") and size == 1 else {}
    toys.arguments(ddp_hang_timeout=HANG_TIMEOUT_S)

    def space(trial):
        # With trials side by side, each rank gets one before any finishes.
        Path(f"began-{rank}").touch()
        wait_for(lambda: len(list(Path().glob("began-*"))) == 3)
        return {"learning_rate": trial.suggest_categorical("rate", RATES)}

    def objective(trial):
        trainer = build(rank, fault, max_steps=8, **space(trial))
        trainer.train()
        return trainer.state.best_metric

    if job == "optimize":
        study = optimize(objective, **options)
    else:
        trainer = build(rank, fault, for_search=True, max_steps=8)
        trainer.hyperparameter_search(space, **options)
        study = toys.study_of(trainer)
    assert all(trial.state.is_finished() for trial in study.trials)
    return {trial.params["rate"]: trial.value for trial in study.trials if trial.value is not None}


def check_ending(ranks, outcome, fault, context):
    kind, culprit, _, _ = fault
    path = ranks.folder / "out" / FILE_NAME
    if kind == "SIGTERM":
        assert outcome.codes == [143] * 3 and not path.exists(), context
        return
    assert all(code for rank, code in enumerate(outcome.codes) if rank != culprit), context
    assert path.exists(), context
    report = json.loads(path.read_text())
    assert report["rank"] == culprit and report["kind"] in FAULTS[kind][1], f"{report} for {context}"
    assert outcome.output.count("why the job ended") == ("stderr closed" not in kind), context


def try_fault(ranks, fault, expected, agent, strategy="ddp"):
    """Raises AssertionError for a hang, a wrongly blamed rank or a lost checkpoint. Returns the outcome."""
    outcome = ranks.launch(lambda rank: train(rank, fault, strategy=strategy), 3, deadline=90, agent=agent)
    context = f"{fault}, agent={agent}, exit codes {outcome.codes}:\n{outcome.output[-5000:]}"
    assert (ranks.folder / "fired").exists(), context
    check_ending(ranks, outcome, fault, context)
    saved = [step_of(folder) for folder in (ranks.folder / "out").glob("checkpoint-*")]
    assert None not in saved and max(saved) >= fault[3] - 2, f"checkpoints {saved} after {context}"
    resumed = ranks.agreed(lambda rank: train(rank, resume=True, strategy=strategy), 3)
    assert resumed == expected, f"resuming differs after {context}"
    return outcome


def try_search_fault(ranks, fault, expected, agent, job, size):
    """The same for a search. Only a trial that raised, or that timed out, may end without a score."""
    outcome = ranks.launch(lambda rank: search(rank, fault, job, size), 3, deadline=90, agent=agent)
    context = f"{fault}, {job}, groups of {size}, agent={agent}, exit codes {outcome.codes}:\n{outcome.output[-5000:]}"
    assert (ranks.folder / "fired").exists(), context
    goes_on = fault[0] == "exception" or (fault[0].startswith("sleep") and size == 1)
    if goes_on:
        assert outcome.codes == [0] * 3 or ("stderr" in fault[0] and all(outcome.results)), context
    else:
        check_ending(ranks, outcome, fault, context)
    scores = outcome.results[0] if goes_on else ranks.agreed(lambda rank: search(rank, None, job, size), 3)
    lost = goes_on or fault[0] == "out of memory"
    assert scores.items() <= expected.items() and len(scores) == len(RATES) - lost, f"{scores} after {context}"
    return outcome


@functools.cache
def unbroken(backend="gloo", strategy="ddp", job="train", size=3):
    with tempfile.TemporaryDirectory() as folder:
        (ranks := Ranks(folder)).use(backend)
        if job == "train":
            return ranks.agreed(lambda rank: train(rank, strategy=strategy), 3)
        return ranks.agreed(lambda rank: search(rank, None, job, size), 3)


def draw(count, seed, jobs):
    chance = random.Random(seed)
    for index in range(count):
        fault = (list(FAULTS)[index % len(FAULTS)], chance.randrange(3), chance.choice(PHASES), chance.randint(3, 8))
        job = chance.choice(jobs)
        if job != "train":  # trials are shorter
            fault = (*fault[:3], min(fault[3], 6))
        yield fault, chance.random() < 0.5, job, 3 if job == "train" else chance.choice([1, 3])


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
    parser.add_argument("--backend", choices=["gloo", "strict", "nccl"], default="gloo")
    parser.add_argument("--strategy", choices=["ddp", *sharding.STRATEGIES], default="ddp", help="for --job train")
    parser.add_argument("--job", nargs="+", choices=["train", "search", "optimize"], default=["train"])
    options = parser.parse_args()
    if options.stock:
        return show_stock()
    seconds, failures = defaultdict(list), []

    def one(case):
        fault, agent, job, size = case
        with tempfile.TemporaryDirectory() as folder:
            (ranks := Ranks(folder)).use(options.backend)
            try:
                expected = unbroken(options.backend, options.strategy, job, size)
                if job == "train":
                    outcome = try_fault(ranks, fault, expected, agent, options.strategy)
                    seconds[fault[0]].append(outcome.ended - toys.fired_at(folder))
                else:
                    try_search_fault(ranks, fault, expected, agent, job, size)
            except AssertionError as error:
                failures.append(error)
                print(f"FAILED {case}: {error}", flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, draw(options.count, options.seed, options.job)))
    print(f"Seconds from the fault until no process is left, with ddp_hang_timeout={HANG_TIMEOUT_S}:")
    for kind, values in seconds.items():
        print(
            f"  {kind:22}{len(values):4} faults   median {statistics.median(values):4.1f}   longest {max(values):4.1f}"
        )
    print(f"{options.count - len(failures)} passed, {len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    import faults  # so that the ranks find these functions by name

    faults.main()
