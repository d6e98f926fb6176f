"""Wall time, start-up included, of one search on two cores: MiniLM, 24 fixed learning rates, a global batch of 16.

python benchmarks/search.py BANKING77_FOLDER [MODE ...]

stock      Trainer on two ranks without pruning, since it hangs with it
workers    two unrelated one-process Trainers that share a journal
ddp        this package, each trial on both ranks
parallel   this package, ranks_per_trial=1
ray        Trainer's Ray Tune backend with ASHA, two trials at a time (needs root, for a network namespace)
"""

import argparse
import random
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import optuna
import shared

from hf_ddp_ext.search.storage import journal

MODES = ["stock", "workers", "ddp", "parallel", "ray"]
STEPS, EVALUATE_EVERY = 24, 4
_draw = random.Random(0)
RATES = [1e-5 * 300 ** _draw.random() for _ in range(24)]


def work(mode: str, data: Path, folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(shared.ENCODER)
    name = shared.ENCODER
    trainer = transformers.Trainer(
        **shared.setup(
            mode in ("ddp", "parallel"),
            output_dir=str(folder / "out"),
            max_steps=STEPS,
            eval_strategy="steps",
            eval_steps=EVALUATE_EVERY,
            per_device_train_batch_size=16 if mode in ("workers", "ray") else 8,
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
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-5, 3e-3, log=True)},
        n_trials=len(RATES) // (2 if mode == "workers" else 1),
        backend="optuna",
        pruner=optuna.pruners.NopPruner() if mode == "stock" else optuna.pruners.MedianPruner(),
        storage=journal(folder / "study.log"),
        study_name="benchmark",
        load_if_exists=True,
        **({"ranks_per_trial": 1} if mode == "parallel" else {}),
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
    evaluations = sum(trial.last_result["training_iteration"] for trial in best.run_summary.trials)
    (folder / "summary").write_text(f"{best.objective} {evaluations * EVALUATE_EVERY}")


def without_network(words: list[str], folder: Path) -> list[str]:
    """Ray contacts a DNS server, cloud metadata addresses and its usage server unless it has nowhere to go."""
    from huggingface_hub.constants import HF_HOME

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = [f"HOME={folder}", f"HF_HOME={HF_HOME}", "HF_HUB_OFFLINE=1", "RAY_USAGE_STATS_ENABLED=0"]
    settings += ["RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0"]
    unset = [f"--unset={name}" for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")]
    inside = f"ip link set lo up && {shlex.join(['env', *unset, *settings, *words])}"
    return ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", inside]


def measure(mode: str, data: Path) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        study = optuna.create_study(study_name="benchmark", storage=journal(folder / "study.log"))
        for rate in RATES:
            study.enqueue_trial({"learning_rate": rate})
        words = [__file__, str(data), mode, "--work-in", name]
        alone = [sys.executable, *words]
        commands = {"workers": [alone, alone], "ray": [without_network(alone, folder)]}
        seconds = shared.timed(commands.get(mode) or [shared.two_ranks() + words], folder / "log")
        if mode == "ray":
            best, steps = map(float, (folder / "summary").read_text().split())
        else:
            best, steps = study.best_value, sum(trial.last_step for trial in study.trials)
    print(f"{mode:9}{seconds:6.0f} s   best loss {best:.3f}   {steps:.0f} steps trained", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with Banking77's train.csv and test.csv")
    parser.add_argument("modes", nargs="*", default=MODES)
    parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"no such mode: {', '.join(unknown)}")
    if options.work_in:
        work(options.modes[0], options.data, options.work_in)
    else:
        times = {mode: measure(mode, options.data.resolve()) for mode in options.modes}
        for ours, other in (("ddp", "stock"), ("parallel", "stock"), ("parallel", "workers"), ("parallel", "ray")):
            if ours in times and other in times:
                print(f"{ours} is {times[other] / times[ours]:.2f} times as fast as {other}")
