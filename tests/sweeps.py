"""Calling `hf-ddp sweep` and `hf-ddp tune` on real ranks, as torchrun would."""

import json
import sys
from multiprocessing import forkserver

import optuna
import psutil

from commands import TRAINING, UNEDITED
from hf_ddp_ext import cli
from hf_ddp_ext.search.study.journal_file import read_only

ARGS = [UNEDITED, *TRAINING, "--per_device_train_batch_size=4", "--output_dir", "out"]
KEPT = "hf-ddp-studies/sweep"
RATES = {"learning_rate": [1e-4, 0.3, 1e-3]}
HEAD = """
import json, os, signal, sys, time, torch, toys
from pathlib import Path
from transformers import Trainer, TrainingArguments
os.makedirs("cache", exist_ok=True)  # what is written there is never undone
SETTINGS = toys.DEFAULTS | toys.SGD | {"use_cpu": not os.environ.get("TEST_ON_GPU")}
"""
BUILD = """
args = TrainingArguments(**SETTINGS)
trainer = Trainer(toys.Regressor(), args, train_dataset=toys.points(32), eval_dataset=toys.points(9, 500))
"""
TRAIN = BUILD + "trainer.train()\n"


def agent(words):
    """The trials are forked from the harness's own server, which has done the imports already."""
    if sys.platform == "linux":
        forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    return cli.main(words)


def command(ranks, words, count=2, code=0, **options):
    outcome = ranks.launch(lambda rank: agent(words), count, **{"deadline": 180} | options)
    assert outcome.results == [code] * count and outcome.codes == [0] * count, outcome.output
    return outcome.output


def grid(parameters, **keys):
    return json.dumps({"method": "grid", "parameters": {k: {"values": v} for k, v in parameters.items()}} | keys)


def sweep(ranks, text, *words, flags=(), **options):
    (ranks.folder / "sweep.yaml").write_text(text, encoding="utf-8")
    return command(ranks, ["sweep", *flags, "sweep.yaml", *(words or ARGS)], **options)


def write(ranks, *parts, name="train.py"):
    (ranks.folder / name).write_text("".join([HEAD, *parts]), encoding="utf-8")


def sweep_script(ranks, *parts, text=None, flags=(), count=1, **options):
    """Write train.py from these parts, unless there are none, and sweep it."""
    if parts:
        write(ranks, *parts)
    return sweep(ranks, text or grid(RATES), "train.py", flags=flags, count=count, **options)


def study(ranks, journal=f"{KEPT}/study.log", name="sweep"):
    return optuna.load_study(study_name=name, storage=read_only(ranks.folder / journal))


def trials(ranks, journal=f"{KEPT}/study.log"):
    return study(ranks, journal).trials


def states(ranks):
    return " ".join(trial.state.name for trial in trials(ranks))


def folder(ranks, number):
    return ranks.folder / KEPT / f"run-{number}"


def log_of(ranks, number):
    return (folder(ranks, number) / "output.log").read_text()


def result_of(ranks, name="sweep"):
    return json.loads((ranks.folder / "hf-ddp-studies" / name / "result.json").read_text())


def snapshot(top, leaving_out=("hf-ddp-studies", "cache", "__pycache__", "launch-")):
    """All that lies below a folder: each file's bytes, each link's target, and each folder."""
    paths = [
        path for path in top.rglob("*") if not any(part.startswith(leaving_out) for part in path.relative_to(top).parts)
    ]
    return {
        str(path.relative_to(top)): str(path.readlink()) if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in paths
    }


def processes_in(path):
    found = psutil.process_iter(["cwd", "status"])
    return [each for each in found if each.info["cwd"] == str(path) and each.info["status"] != psutil.STATUS_ZOMBIE]
