"""Until the final run, the user's files stay as they were."""

import errno
import os
import re
import shutil
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import random_scripts
import sweeps
from harness import Ranks, wait_for
from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.runner.undo import restoring, undo_list
from hf_ddp_ext.runner.undo.recorder import Recorder
from sweeps import BUILD, KEPT, RATES, TRAIN, folder, grid, snapshot, states, sweep_script, trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals and links")
NO_FINAL = ["--no-final-run"]
STUCK = """
Path("labels.json").write_text("a trial")
if args.learning_rate == 1e-4:
    Path("cache/stuck").touch()
    while not os.path.exists("cache/go"):
        time.sleep(0.05)
trainer.train()
"""


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(6))
def test_a_random_script_changes_no_file_and_its_final_run_is_the_printed_command(tmp_path, seed):
    random_scripts.check(seed, tmp_path)


def test_a_dry_run_changes_nothing_and_runs_no_finally_block(ranks):
    (ranks.folder / "final").mkdir()
    (ranks.folder / "final/model.safetensors").write_text("mine")
    guarded = "try:\n    trainer.train()\nfinally:\n    Path('cache/unwound').touch()\n"
    sweeps.write(ranks, BUILD, "trainer.save_model('final')\n", guarded)
    before = snapshot(ranks.folder, ("cache", "launch-"))
    sweeps.command(ranks, ["tune", "--dry-run", "train.py"], 1)
    assert snapshot(ranks.folder, ("cache", "launch-")) == before
    assert not (ranks.folder / "cache/unwound").exists()


def test_what_a_trial_wrote_is_in_its_folder_and_no_later_trial_sees_it(ranks):
    script = (
        "assert not os.path.exists('rate.txt')\nPath('rate.txt').write_text(str(args.learning_rate))\ntrainer.train()"
    )
    sweep_script(ranks, "SETTINGS['logging_strategy'] = 'epoch'", BUILD, script, flags=NO_FINAL)
    assert [float((folder(ranks, n) / "files/rate.txt").read_text()) for n in range(3)] == RATES["learning_rate"]
    assert "'loss'" in sweeps.log_of(ranks, 2)
    assert "eval_loss" in sweeps.log_of(ranks, 2)


def kill_in_a_trial(ranks, first=""):
    sweeps.write(ranks, first, BUILD, STUCK)
    (ranks.folder / "labels.json").write_text("older")
    (ranks.folder / "sweep.yaml").write_text(grid(RATES))

    def kill(processes):
        wait_for((ranks.folder / "cache/stuck").exists)
        os.kill(processes[0].pid, signal.SIGKILL)

    ranks.launch(lambda rank: sweeps.agent(["sweep", "sweep.yaml", "train.py"]), 1, meanwhile=kill)
    assert (ranks.folder / "labels.json").read_text() == "a trial"
    (ranks.folder / "other.py").touch()


def test_after_a_kill_any_command_puts_the_files_back_although_the_study_is_gone(ranks):
    kill_in_a_trial(ranks)
    shutil.rmtree(ranks.folder / "hf-ddp-studies")
    sweeps.command(ranks, ["run", "other.py"], 1)
    assert (ranks.folder / "labels.json").read_text() == "older"
    assert not (ranks.folder / undo_list.NAME).exists()


def test_work_done_after_a_kill_stays_and_the_original_is_named(ranks):
    kill_in_a_trial(ranks)
    time.sleep(1)
    (ranks.folder / "labels.json").write_text("newer")
    output = sweeps.command(ranks, ["run", "other.py"], 1)
    assert (ranks.folder / "labels.json").read_text() == "newer"
    assert (ranks.folder / restoring.ORIGINALS / "labels.json").read_text() == "older"
    assert f"{restoring.ORIGINALS}/labels.json" in output


def test_a_second_command_is_stopped_before_it_writes_a_path_of_the_first(ranks):
    sweeps.write(ranks, BUILD, STUCK)
    sweeps.write(ranks, "Path('labels.json').write_text('second')", TRAIN, name="other.py")
    (ranks.folder / "labels.json").write_text("mine")
    seen = []

    def second(processes):
        wait_for((ranks.folder / "cache/stuck").exists)
        other = Ranks(ranks.folder)
        other._launches = 10
        seen.extend(
            [sweeps.command(other, ["tune", "other.py"], 1, code=2), (ranks.folder / "labels.json").read_text()]
        )
        (ranks.folder / "cache/go").touch()

    sweep_script(ranks, flags=NO_FINAL, meanwhile=second)
    assert "Another hf-ddp command is using" in seen[0]
    assert seen[1] == "a trial"
    assert (ranks.folder / "labels.json").read_text() == "mine"


def no_room(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("change", ["replace", "edit", "unlink"])
def test_an_original_comes_back_on_a_disk_without_hard_links_that_has_filled_up(tmp_path, monkeypatch, change):
    (path := tmp_path / "model").write_text("mine")
    monkeypatch.setattr(os, "link", no_room)
    with restoring.running(str(tmp_path), "command", "run", str(tmp_path / "full/run-0")) as writer:
        Recorder(writer).before_change(str(path), change, False)
        path.unlink() if change == "unlink" else path.write_text("a trial's")
        (tmp_path / "full").touch()  # so that nothing can be kept there
    assert snapshot(tmp_path) == {"model": b"mine", "full": b""}


def test_a_write_is_stopped_each_time_that_the_original_cannot_be_copied(tmp_path, monkeypatch):
    (path := tmp_path / "table").write_text("mine")
    monkeypatch.setattr(shutil, "copy2", no_room)
    with restoring.running(str(tmp_path), "command", "run", str(tmp_path / "run-0")) as writer:
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                Recorder(writer).before_change(str(path), "edit", False)
    assert snapshot(tmp_path) == {"table": b"mine"}


def test_a_trial_is_stopped_before_it_sets_aside_what_a_final_run_is_writing(tmp_path):
    path = str(tmp_path / "model")
    with restoring.running(str(tmp_path), "one", "final", None) as final:
        Recorder(final).before_change(path, "replace", True)
        (tmp_path / "model").write_text("the final run's")
        with restoring.running(str(tmp_path), "two", "trial", "run-0") as trial, pytest.raises(SearchRefused):
            Recorder(trial).before_change(path, "replace", True)
    assert snapshot(tmp_path) == {"model": b"the final run's"}


def test_a_file_on_another_disk_waits_on_that_disk(tmp_path):
    path = f"/dev/shm/hf-ddp-test-{os.getpid()}"
    with open(path, "w") as file:
        file.write("mine")
    try:
        with restoring.running(str(tmp_path), "command", "run", str(tmp_path / "run-0")) as writer:
            Recorder(writer).before_change(path, "replace", False)
            assert not list(tmp_path.rglob("*.original"))
            with open(path, "w") as file:
                file.write("a trial's")
        with open(path) as file:
            assert file.read() == "mine"
        assert (tmp_path / "run-0/outside" / path.lstrip("/")).read_text() == "a trial's"
    finally:
        os.unlink(path)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["OUT", "f'{OUT}/checkpoint-6'"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_script_finds_its_own_model_in_the_folder_that_it_names(ranks, path, size):
    script = f"""
from transformers import AutoModelForSequenceClassification
OUT = "out"
args = TrainingArguments(**SETTINGS | {{"output_dir": OUT, "save_strategy": "steps"}})
trainer = Trainer(toys.classifier(), args, toys.collate, toys.sentences(16), toys.sentences(4, 16))
trainer.train()
trainer.save_model()
args.distributed_state.wait_for_everyone()
assert toys.weights(AutoModelForSequenceClassification.from_pretrained({path})) == toys.weights(trainer.model)
"""
    sweep_script(ranks, script, flags=[f"--ranks-per-trial={size}", *NO_FINAL], count=2)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE"
    assert not (ranks.folder / "out").exists()


def test_a_trial_beside_another_is_not_scored_on_what_that_one_wrote(ranks):
    script = """
def meet(state, control):
    if state.global_step == 1 and args.learning_rate == 1e-4:
        torch.save(trainer.model.state_dict(), "shared.pt")
        Path("cache/written").touch()
        time.sleep(600)
    while not os.path.exists("cache/written"):
        time.sleep(0.05)
trainer.add_callback(toys.On(step_end=meet))
trainer.train()
trainer.model.load_state_dict(torch.load("shared.pt"))
trainer.evaluate()
"""
    output = sweep_script(ranks, BUILD, script, flags=["--parallel=2"], count=2, code=2)
    assert "shared.pt, which another trial has written" in output
    assert not (ranks.folder / "shared.pt").exists()


def test_a_trial_is_not_scored_on_an_earlier_runs_checkpoint(ranks):
    sweeps.write(ranks, "SETTINGS |= {'save_strategy': 'steps', 'max_steps': 9}", TRAIN, name="earlier.py")
    sweeps.command(ranks, ["run", "earlier.py"], 1)
    script = """
from safetensors.torch import load_file
trainer.model.load_state_dict(load_file(max(Path("out").glob("checkpoint-*")) / "model.safetensors"))
trainer.evaluate()
"""
    output = sweep_script(ranks, "SETTINGS['save_strategy'] = 'steps'", TRAIN, script, code=2)
    assert "checkpoint-9/model.safetensors after it has trained" in output


@pytest.mark.slow
def test_a_paused_trial_gets_its_files_back_and_not_the_users_checkpoint(ranks):
    settings = "SETTINGS |= toys.KEEPING_BEST | {'max_steps': 16}"
    sweeps.write(ranks, settings, "| {'max_steps': 14, 'learning_rate': 1e-6}", TRAIN, name="earlier.py")
    sweeps.command(ranks, ["run", "earlier.py"], 1)
    before = snapshot(ranks.folder / "out")
    counting = "trainer.add_callback(toys.On(step_end=lambda *_: print('STEP')))\ntrainer.train()"
    text = grid({"learning_rate": [0.2, 1e-3, 1e-4, 1e-5]})
    assert "Trial 0 pauses" in sweep_script(
        ranks, settings, BUILD, counting, text=text, flags=["--scheduler=halving", *NO_FINAL]
    )
    assert sweeps.log_of(ranks, 0).count("STEP") == 16
    assert snapshot(ranks.folder / "out") == before
    sweep_script(ranks, text=grid({"learning_rate": [0.2]}, name="alone"), flags=NO_FINAL)
    assert trials(ranks)[0].value == pytest.approx(sweeps.study(ranks, name="alone").best_value)


def test_a_script_that_would_remove_the_study_is_stopped(ranks):
    script = "import shutil\nshutil.rmtree('out', ignore_errors=True)"
    output = sweep_script(ranks, script, TRAIN, flags=["--storage=out/study.log"], code=2)
    assert "which holds the study" in output
    assert (ranks.folder / "out/study.log").exists()


def test_tune_keeps_no_checkpoints_and_its_folder_out_of_git(ranks):
    sweeps.write(ranks, "SETTINGS |= toys.KEEPING_BEST", TRAIN)
    sweeps.command(ranks, ["tune", "--budget=6", *NO_FINAL, "train.py"], 1)
    assert not list(ranks.folder.rglob("checkpoint-*"))
    assert (ranks.folder / KEPT).with_name("train").joinpath(".gitignore").read_text() == "*\n"


def test_an_sqlite_database_that_trials_add_to_stays_as_it_was(ranks):
    with closing(sqlite3.connect(ranks.folder / "runs.db")) as database, database:
        database.execute("CREATE TABLE runs (rate)")
    before = (ranks.folder / "runs.db").read_bytes()
    script = """
import sqlite3
database = sqlite3.connect("file:runs.db?mode=rw", uri=True)
database.execute("PRAGMA journal_mode=WAL")
assert not database.execute("SELECT * FROM runs").fetchall()
database.execute("INSERT INTO runs VALUES (?)", [args.learning_rate])
database.commit()
sqlite3.connect("new.db").execute("CREATE TABLE more (rate)")
trainer.train()
"""
    sweep_script(ranks, BUILD, script, flags=NO_FINAL)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE"
    assert [path.name for path in ranks.folder.glob("*.db*")] == ["runs.db"]
    assert (ranks.folder / "runs.db").read_bytes() == before
    with closing(sqlite3.connect(folder(ranks, 2) / "files/runs.db")) as database:
        assert database.execute("SELECT * FROM runs").fetchall() == [(RATES["learning_rate"][2],)]


def test_a_wait_for_the_list_is_not_silent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(undo_list, "REMIND_AFTER_S", 0.05)
    undo = undo_list.UndoList.of_project(str(tmp_path))

    def take():
        with undo.locked():
            return True

    with ThreadPoolExecutor() as pool:
        with undo.locked():
            taken = pool.submit(take)
            wait_for(lambda: "which another hf-ddp process holds" in caplog.text)
            assert not taken.done()
        assert taken.result(timeout=30)


def test_a_wait_shows_no_secret(caplog):
    undo_list.waits.warning("Waiting for postgresql://me:hunter22@db/studies.")
    assert "postgresql://me" in caplog.text and "hunter22" not in caplog.text


def test_a_trial_that_waits_for_its_turn_says_so_on_the_console(ranks):
    script = """
import logging
from hf_ddp_ext.runner.undo import undo_list
undo_list.REMIND_AFTER_S = 0.2
logging.getLogger().addHandler(logging.FileHandler("cache/said.log"))
Path("labels.json").write_text("a trial")
while os.path.exists("cache/probed") and "Waiting" not in Path("cache/said.log").read_text():
    time.sleep(0.05)  # the first trial keeps its turn until the second has waited
Path("cache/probed").touch()
"""
    text = grid({"learning_rate": [0.1, 0.2]})
    output = sweep_script(ranks, script, TRAIN, text=text, flags=["--parallel=2", *NO_FINAL], count=2)
    assert states(ranks) == "COMPLETE COMPLETE"
    assert re.search(r"Trial [01], rank 0 on \S+: Waiting for another trial", output)


def test_after_a_kill_a_file_that_was_moved_out_of_the_project_comes_back_alone(tmp_path):
    ranks = Ranks(tmp_path / "project")
    for name in ("project/final", "outside", "temporary"):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
    ranks.env["TMPDIR"] = str(tmp_path / "temporary")
    (ranks.folder / "final/model.pt").write_text("mine")
    kill_in_a_trial(ranks, "os.rename('final', '../outside/old')\n")  # it is killed only after this line
    time.sleep(2 * restoring._SLACK_S)  # any change to a file is now later than the kill
    restoring.put_back(os.path.realpath(ranks.folder))
    assert (ranks.folder / "final/model.pt").read_text() == "mine"
    assert list((tmp_path / "outside").iterdir()) == []
