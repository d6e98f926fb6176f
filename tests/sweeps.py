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
RATES = {"learning_rate": [1e-4, 0.3, 1e-3]}
HEAD = """
import json, os, signal, sys, time, torch, toys
from pathlib import Path
from transformers import Trainer, TrainingArguments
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
    flags = ["--storage=out/study.log", *flags]
    return sweep(ranks, text or grid(RATES), "train.py", flags=flags, count=count, **options)


def study(ranks, journal="out/study.log", name="sweep"):
    return optuna.load_study(study_name=name, storage=read_only(ranks.folder / journal))


def trials(ranks, journal="out/study.log"):
    return study(ranks, journal).trials


def states(ranks):
    return " ".join(trial.state.name for trial in trials(ranks))


def folder(ranks, number):
    return ranks.folder / "out" / f"run-{number}" / "trainer-0"


def processes_in(path):
    found = psutil.process_iter(["cwd", "status"])
    return [each for each in found if each.info["cwd"] == str(path) and each.info["status"] != psutil.STATUS_ZOMBIE]
