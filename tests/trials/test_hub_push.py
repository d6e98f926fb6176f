"""Pushes to a stand-in for the Hub, on loopback."""

import sqlite3
from contextlib import closing
from pathlib import Path

import optuna

import stand_in_hub
import toys
from hf_ddp_ext.cli.study import html_report
from hf_ddp_ext.search.study.journal_file import journal

OURS = [
    *("hf_ddp_ext_report.json", ".hf_ddp_ext_report.json.77", "run-0/hf_ddp_ext_trial.json"),
    *(".partial-checkpoint/optimizer.pt", "run-0/trainer-0/.partial-checkpoint/checkpoint-2/optimizer.pt"),
    *("run-0/.paused-1/optimizer.pt", "run-0/.best-model/weights.pt", "run-0/.best-model.partial/weights.pt"),
    *("run-0/trainer-0/.best-model/adapter/config.json", ".best-model/weights.pt"),
    *("a/b/notes [1].txt.lock", "tuning-journal"),
]
JOURNAL = "a/b/notes [1].txt"
DATABASE = "tuning"
PAGE = "a/trials.html"
USERS = [
    *("study.log", "report.html", "a/b/notes 1.txt", "a/uv.lock", "tuning.txt"),
    *("run-0/checkpoint-2/model.bin", ".paused-notes/a"),
]


def fill(folder):
    html_report.write(optuna.create_study(storage=journal(folder / JOURNAL)), folder / PAGE)
    optuna.create_study(storage=f"sqlite:///{folder / DATABASE}")
    for name in [*OURS, *USERS]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    (folder / "empty").touch()
    with closing(sqlite3.connect(folder / "own.db")) as database:
        database.execute("CREATE TABLE trials (name)")


def test_a_push_leaves_out_our_files_and_none_of_the_users(ranks):
    def body(rank):
        uploaded = stand_in_hub.start()
        pushes = {}
        fill(Path("out"))
        options = {"hub_model_id": "me/model", "hub_token": "for-the-stand-in", "save_strategy": "steps"}
        options |= {"save_steps": 1, "max_steps": 1, "model": toys.classifier(), "train": toys.sentences(4)}

        def note(name):
            pushes[name] = set(uploaded)
            uploaded.clear()

        for strategy in ("every_save", "checkpoint", "all_checkpoints"):
            trainer = toys.trainer(push_to_hub=True, hub_strategy=strategy, **options)
            trainer.train()
            for job in trainer.push_in_progress.jobs:
                job.result()
            note(strategy)
        toys.trainer(push_to_hub=True, hub_strategy="end", **options).save_model()
        note("save_model")
        toys.trainer(stock=True, **options).push_to_hub(blocking=False).result()
        note("a trainer without the callback")
        return pushes

    pushes = ranks.agreed(body, 1)
    for name, paths in pushes.items():
        assert not paths & {*OURS, JOURNAL, DATABASE, PAGE}, name
        assert paths >= {*USERS, "empty", "own.db", "model.safetensors"}, name
    assert "last-checkpoint/optimizer.pt" in pushes["checkpoint"]
    assert "checkpoint-1/optimizer.pt" in pushes["all_checkpoints"] - pushes["every_save"]
