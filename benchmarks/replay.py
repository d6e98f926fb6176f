"""Replay the scheduler and Optuna's pruners on the recorded learning curves in `curves/`.

python benchmarks/replay.py

Each seed takes 24 of a task's settings, in a random order. Regret is the final loss of the winner above that of the
best of the 24. A simulated step takes one unit of time on one rank, a pause one more, and n ranks are n ** 0.7 times as
fast as one.
"""

import heapq
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import optuna
from optuna import pruners

from hf_ddp_ext.search.halving import promotion
from hf_ddp_ext.search.halving.rung_steps import TrainingSchedule, place_rungs

SEEDS, TRIALS = 200, 24
Losses = dict[int, float]


@dataclass
class Result:
    steps: int
    best: float
    idle: float = 0.0


def prune(curves: list[Losses], pruner: pruners.BasePruner, seed: int) -> Result:
    study, steps = optuna.create_study(pruner=pruner, study_name=str(seed)), 0
    for losses in curves:
        trial, last = study.ask(), max(losses)
        for step, loss in losses.items():
            trial.report(loss, step)
            if step < last and trial.should_prune():
                break
        steps += step
        if step == last and math.isfinite(loss):
            study.tell(trial, loss)
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return Result(steps, study.best_value)


def schedule(curves: list[Losses], rungs: list[int], ranks: int) -> Result:
    """Run one wave on `ranks` groups of one rank, which join in aligned blocks as they do in a job."""
    known, free, steps = [promotion.Curve() for _ in curves], set(range(ranks)), 0
    running: list[tuple[float, int, range]] = []
    now = busy = 0.0
    while (due := promotion.tasks(known, ranks)) or running:
        for task in due:
            blocks = (range(start, start + task.groups) for start in range(0, ranks, task.groups))
            block = next(filter(free.issuperset, blocks), None)
            if block and all(place != task.place for _, place, _ in running):
                rung = len(known[task.place].scores)
                segment = rungs[rung] - (rungs[rung - 1] if rung else 0)
                seconds = segment / task.groups**0.7 + 1
                steps, busy = steps + segment, busy + seconds * task.groups
                free.difference_update(block)
                heapq.heappush(running, (now + seconds, task.place, block))
        now, place, block = heapq.heappop(running)
        free.update(block)
        loss = curves[place][rungs[len(known[place].scores)]]
        known[place].scores.append(loss if math.isfinite(loss) else math.inf)
        known[place].has_ended = len(known[place].scores) == len(rungs) or not math.isfinite(loss)
    best = min(curve.scores[-1] for curve in known if len(curve.scores) == len(rungs))
    return Result(steps, best, 1 - busy / (now * ranks))


def report(path: Path) -> None:
    task = json.loads(path.read_text(encoding="utf-8"))
    total, every = task["steps"], task["evaluate_every"]
    recorded = [{every * (n + 1): loss for n, loss in enumerate(each["losses"])} for each in task["curves"]]
    rungs = [*place_rungs(TrainingSchedule(total, task["warmup"], range(every, total, every))), total]
    methods: dict[str, Callable[[list[Losses], int], Result]] = {
        "scheduler": lambda curves, seed: schedule(curves, rungs, 1),
        "median": lambda curves, seed: prune(curves, pruners.MedianPruner(), seed),
        "successive halving": lambda curves, seed: prune(curves, pruners.SuccessiveHalvingPruner(rungs[0]), seed),
        "Hyperband": lambda curves, seed: prune(curves, pruners.HyperbandPruner(every, total), seed),
    }
    samples = [random.Random(seed).sample(recorded, TRIALS) for seed in range(SEEDS)]
    truths = [min(each[total] for each in curves if math.isfinite(each[total])) for curves in samples]
    print(f"{path.stem}: rungs at {rungs}, {TRIALS * total} steps without pruning")
    for name, method in methods.items():
        results = [method(curves, seed) for seed, curves in enumerate(samples)]
        regrets = [result.best / truth - 1 for result, truth in zip(results, truths, strict=True)]
        print(
            f"  {name:20}{fmean(result.steps for result in results):4.0f} steps   regret: mean {fmean(regrets):.2%}, "
            f"worst {max(regrets):.2%}, above 3% in {fmean(regret > 0.03 for regret in regrets):.0%}"
        )
    for ranks, trials in ((8, TRIALS), (64, TRIALS), (64, promotion.LARGEST_WAVE)):
        waves = samples if trials == TRIALS else [random.Random(n).choices(recorded, k=trials) for n in range(10)]
        idle = fmean(schedule(curves, rungs, ranks).idle for curves in waves)
        print(f"  {trials} trials on {ranks} ranks: idle {idle:.0%}")


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for recorded in sorted(Path(__file__).with_name("curves").glob("*.json")):
        report(recorded)
