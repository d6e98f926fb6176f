"""Wall time, start-up included, of one search on two cores: MiniLM, 24 fixed learning rates, a global batch of 16.

python benchmarks/search.py BANKING77_FOLDER [MODE ...] [--plot FILE]

stock      Trainer on two ranks without pruning, since it hangs with it
workers    two unrelated one-process Trainers that share a journal
halving    the same with a successive-halving pruner that is set for the task
ddp        this package, each trial on both ranks
parallel   this package, ranks_per_trial=1
scheduled  this package, ranks_per_trial=1 and scheduler="halving"
ray        Trainer's Ray Tune backend with ASHA, two trials at a time (needs root, for a network namespace)

scheduled-without-cutting, -skipping and -widening each leave out one part, to show what it gains.
"""

import argparse
import itertools
import json
import random
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import optuna
import shared

from hf_ddp_ext.search.study.storage import journal

MODES = ["stock", "workers", "halving", "ddp", "parallel", "scheduled", "ray"]
PARTS = ["cutting", "skipping", "widening"]
UNRELATED = ("workers", "halving")
STEPS, EVALUATE_EVERY = 24, 4
_draw = random.Random(0)
RATES = [1e-5 * 300 ** _draw.random() for _ in range(24)]


class Run(NamedTuple):
    seconds: float
    results: list[tuple[float, float]]
    """When each fully trained trial ended, and its loss."""


def leave_out(part: str) -> None:
    from hf_ddp_ext.search.halving import promotion
    from hf_ddp_ext.trainer.training import by_length
    from hf_ddp_ext.trials import rungs

    owner, name, stand_in = {
        "cutting": (by_length, "cut", lambda trainer, batch, meter: [batch]),
        "skipping": (rungs, "_nothing_needs_evaluations", lambda trainer: False),
        "widening": (promotion, "_groups_for", lambda trials, groups: 1),
    }[part]
    mock.patch.object(owner, name, stand_in).start()


def work(mode: str, data: Path, folder: Path) -> None:
    import transformers

    mode, _, part = mode.partition("-without-")
    if part:
        leave_out(part)
    tokenizer = transformers.AutoTokenizer.from_pretrained(shared.ENCODER)
    name = shared.ENCODER
    trainer = transformers.Trainer(
        **shared.setup(
            mode in ("ddp", "parallel", "scheduled"),
            output_dir=str(folder / "out"),
            max_steps=STEPS,
            eval_strategy="steps",
            eval_steps=EVALUATE_EVERY,
            per_device_train_batch_size=16 if mode in (*UNRELATED, "ray") else 8,
            per_device_eval_batch_size=16,
        ),
        model_init=lambda: transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=10),
        train_dataset=shared.intents(data / "train.csv", 384, tokenizer),
        eval_dataset=shared.intents(data / "test.csv", 64, tokenizer),
        processing_class=tokenizer,
    )
    if mode == "ray":
        tune(trainer, folder)
        return
    options = {
        "stock": {"pruner": optuna.pruners.NopPruner()},
        "halving": {"pruner": optuna.pruners.SuccessiveHalvingPruner(EVALUATE_EVERY, reduction_factor=4)},
        "parallel": {"ranks_per_trial": 1},
        "scheduled": {"ranks_per_trial": 1, "scheduler": "halving"},
    }
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-5, 3e-3, log=True)},
        n_trials=len(RATES) // (2 if mode in UNRELATED else 1),
        backend="optuna",
        storage=journal(folder / "study.log"),
        study_name="benchmark",
        load_if_exists=True,
        **options.get(mode, {}),
    )


def tune(trainer: Any, folder: Path) -> None:
    import ray.tune

    ray.init(num_cpus=2, include_dashboard=False)
    best = trainer.hyperparameter_search(
        lambda _: {"learning_rate": ray.tune.grid_search(RATES)},
        lambda metrics: metrics["eval_loss"],
        n_trials=1,
        backend="ray",
        scheduler=ray.tune.schedulers.ASHAScheduler(metric="objective", mode="min", max_t=STEPS // EVALUATE_EVERY),
        resources_per_trial={"cpu": 1},
        storage_path=str(folder / "ray"),
        reuse_actors=True,
    )
    results = [trial.last_result for trial in best.run_summary.trials]
    ends = [(each["timestamp"], each["training_iteration"] * EVALUATE_EVERY, each["objective"]) for each in results]
    (folder / "ends.json").write_text(json.dumps(ends))


def without_network(words: list[str], folder: Path) -> list[str]:
    """Ray contacts a DNS server, cloud metadata addresses and its usage server unless it has nowhere to go."""
    from huggingface_hub.constants import HF_HOME

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = [f"HOME={folder}", f"HF_HOME={HF_HOME}", "HF_HUB_OFFLINE=1", "RAY_USAGE_STATS_ENABLED=0"]
    settings += ["RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"]
    unset = [f"--unset={name}" for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")]
    inside = f"ip link set lo up && {shlex.join(['env', *unset, *settings, *words])}"
    return ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", inside]


def measure(mode: str, data: Path) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        study = optuna.create_study(study_name="benchmark", storage=journal(folder / "study.log"))
        for rate in RATES:
            study.enqueue_trial({"learning_rate": rate})
        words = [__file__, str(data), mode, "--work-in", name]
        alone = [sys.executable, *words]
        commands = {each: [alone, alone] for each in UNRELATED} | {"ray": [without_network(alone, folder)]}
        began = time.time()
        seconds = shared.timed(commands.get(mode) or [shared.two_ranks() + words], folder / "log")
        if mode == "ray":
            ends = json.loads((folder / "ends.json").read_text())
        else:
            ends = [(trial.datetime_complete.timestamp(), trial.last_step, trial.value) for trial in study.trials]
    scale = 2 if mode == "stock" else 1  # stock multiplies the loss by the number of ranks
    results = sorted((when - began, loss / scale) for when, steps, loss in ends if steps == STEPS and loss is not None)
    best, steps = min(loss for _, loss in results), sum(steps for _, steps, _ in ends)
    print(f"{mode:28}{seconds:6.0f} s   best loss {best:.3f}   {steps} steps trained", flush=True)
    return Run(seconds, results)


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for mode, run in runs.items():
        times, losses = zip(*run.results, strict=True)
        best = list(itertools.accumulate(losses, min))
        axes.step([*times, run.seconds], [*best, best[-1]], where="post", label=mode, marker="o", markevery=[-1])
    axes.set(xlabel="Seconds since the start. A dot marks the end of the job.", ylabel="Best loss of a finished trial")
    axes.set_xlim(left=0)
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with Banking77's train.csv and test.csv")
    parser.add_argument("modes", nargs="*", default=MODES)
    parser.add_argument("--plot", type=Path, help="where to plot the best loss against time (needs matplotlib)")
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if unknown := set(options.modes) - {*MODES, *(f"scheduled-without-{part}" for part in PARTS)}:
        parser.error(f"no such mode: {', '.join(unknown)}")
    if options.work_in:
        work(options.modes[0], options.data, options.work_in)
    else:
        runs = {mode: measure(mode, options.data.resolve()) for mode in options.modes}
        for ours in [mode for mode in runs if mode in ("ddp", "parallel", "scheduled")]:
            ratios = [f"{run.seconds / runs[ours].seconds:.2f} {mode}" for mode, run in runs.items() if mode != ours]
            print(f"The speed of {ours} against: {', '.join(ratios)}")
        if options.plot:
            plot(runs, options.plot)
