"""`hf-ddp study`, on running searches and on stored studies."""

import json
import os
import re
import signal
import sqlite3
import sys
from html.parser import HTMLParser
from pathlib import Path

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

import toys
from commands import HF_DDP, succeed
from harness import wait_for
from hf_ddp_ext import PruningCallback, cli, optimize
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study import jobs
from hf_ddp_ext.search.study.journal_file import journal

MARKUP = '</script><img src=x onerror="document.title=1"><b>%{x} $a$ &amp;'
SPACE = {
    "rate": FloatDistribution(1e-5, 1e-2, log=True),
    "layers": IntDistribution(2, 8, step=2),
    "kind": CategoricalDistribution(["1e-5", 2e-5, None, True, MARKUP]),
    MARKUP: FloatDistribution(0, 1),
}


@pytest.fixture
def study_command(capsys):
    def run(*words, code=0):
        capsys.readouterr()
        exit_code = cli.main(["study", *map(str, words)])
        said = capsys.readouterr()
        assert exit_code == code, said
        return said.err if code else said.out

    return run


def plain_study(storage, name="plain"):
    """A study that only Optuna has written, with every state, and with text that a page or terminal would act on."""
    study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    scores = [0.5, 0.9, 0.7, float("-inf")]
    for number, state in enumerate([TrialState.COMPLETE] * 4 + [TrialState.PRUNED] + [TrialState.FAIL] * 3):
        params = {"rate": 10 ** -(2 + number / 3), "layers": 2 + number % 4 * 2, MARKUP: number / 10}
        params["kind"] = SPACE["kind"].choices[number % 5]
        failure = {
            5: f"Rank 0 on a failed in trial 5, step 2, training: MemoryError: 20 MiB \x1b[2J{MARKUP}",
            6: f"Rank 1 on b failed in trial 6, step 9, training: MemoryError: 3.5 MiB \x1b[2J{MARKUP}\nmore",
        }.get(number)
        trial = create_trial(
            state=state,
            value=scores[number] if number < 4 else None,
            params=params,
            distributions=SPACE,
            intermediate_values={1: 0.1, 2: number / 10},
            user_attrs={"failure": failure, "metrics": {"eval_f1": scores[number % 4], "epoch": 0.5}},
        )
        study.add_trial(trial)
    study.ask()
    return study


def held_until_told(trial):
    """An objective whose trials after the first wait for the test."""
    rate, kind = trial.suggest_float("rate", 0, 1), trial.suggest_categorical("kind", [(1, 2), (3, 4)])
    trial.report(rate, 7)
    Path(f"began-{trial.number}").touch()
    wait_for(lambda: trial.number == 0 or Path(f"go-{trial.number}").exists(), 120)
    return rate + kind[0]


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["study.log", "sqlite:///study.db"])
def test_status_add_and_stop_on_a_running_search(ranks, study_command, monkeypatch, storage):
    monkeypatch.chdir(ranks.folder)

    def search(rank, n_trials=50):
        study = optimize(held_until_told, n_trials, storage=storage, load_if_exists=True, ranks_per_trial=1)
        return [(trial.state.name, trial.params["rate"], list(trial.params["kind"])) for trial in study.trials]

    def steer(processes):
        wait_for(lambda: Path("began-1").exists() and Path("began-2").exists(), 120)
        wait_for(lambda: json.loads(study_command("status", storage, "--json"))["seconds_left"] is not None)
        status = json.loads(study_command("status", storage, "--json"))
        assert [(trial["number"], trial["step"]) for trial in status["running"]] == [(1, 7), (2, 7)]
        assert status["best"][0]["number"] == 0 and status["jobs"][0]["pid"] == processes[0].pid
        assert re.search(r"1 of 50 done, about [\d:]+ left", study_command("status", storage))

        assert "next to start" in study_command("add", storage, "rate=0.125", "kind=[3,4]")
        Path("go-1").touch()
        wait_for(Path("began-3").exists)
        assert "will finish its running trials" in study_command("stop", storage)
        assert "stopping when" in study_command("status", storage)
        for number in (2, 3, 4):
            Path(f"go-{number}").touch()

    trials = ranks.agreed(search, meanwhile=steer)
    assert [state for state, *_ in trials] == ["COMPLETE"] * 4 and trials[3][1:] == (0.125, [3, 4])
    assert ranks.output.count("`hf-ddp study stop` was run") == 1
    assert "nothing to stop" in study_command("stop", storage)
    assert len(ranks.agreed(lambda rank: search(rank, 1), 1)) == 5, "an old request stopped a new job"


def test_stop_lets_the_scheduler_finish_the_trials_that_it_has_paused(ranks, study_command):
    def objective(trial):
        rate = trial.suggest_float("rate", 0.01, 0.1)
        if trial.number == 5:
            Path("began").touch()
            wait_for(Path("go").exists, 120)
        trainer = toys.trainer(callbacks=[PruningCallback(trial, "loss")], learning_rate=rate, max_steps=8)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    def steer(processes):
        wait_for((ranks.folder / "began").exists, 120)
        assert "Trials: 1 running, 5 paused." in study_command("status", ranks.folder)
        study_command("stop", ranks.folder)
        (ranks.folder / "go").touch()

    ranks.run(
        lambda rank: optimize(objective, 30, scheduler="halving", storage="study.log") and None, 1, meanwhile=steer
    )
    counts = json.loads(study_command("status", ranks.folder, "--json"))["counts"]
    assert counts["complete"] >= 1 and counts["complete"] + counts["pruned"] == sum(counts.values()) == 6


def test_a_trial_added_to_a_grid_leaves_the_grid_whole(ranks, study_command):
    def search(n_trials):
        def objective(trial):
            return trial.suggest_float("a", 0, 9) + trial.suggest_int("b", 0, 1)

        options = {"storage": "study.log", "load_if_exists": True}
        study = optimize(
            objective, n_trials, sampler=optuna.samplers.GridSampler({"a": [1, 2], "b": [0, 1]}), **options
        )
        return sorted((trial.params["a"], trial.params["b"]) for trial in study.trials)

    ranks.run(lambda rank: search(3), 1)
    assert "needs every value. Add 'b'" in study_command("add", ranks.folder, "a=5", code=2)
    assert "when the search is resumed" in study_command("add", ranks.folder, "a=5", "b=1")
    assert ranks.agreed(lambda rank: search(None), 1) == [(1, 0), (1, 1), (2, 0), (2, 1), (5, 1)]


def test_the_trial_of_a_dead_job_is_not_called_running(ranks, study_command):
    die = lambda trial: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    assert ranks.launch(lambda rank: optimize(die, 1, storage="study.log"), 1).codes == [-9]
    said = study_command("status", ranks.folder)
    assert "Trials: 1 abandoned." in said and "No job is running." in said
    ranks.run(lambda rank: optimize(lambda trial: 1, 1, storage="study.log", load_if_exists=True), 1)
    assert "Trials: 1 complete, 1 interrupted." in study_command("status", ranks.folder)


def test_a_job_on_a_host_with_a_slow_clock_is_asked_to_stop_too(tmp_path, study_command):
    study = plain_study(journal(tmp_path / "study.log"))
    compat.set_study_attr(study, jobs.LEASE + "far", {"machine": "far", "pid": 1, "ended": False, "renewed": 0})
    assert "Plain Optuna workers cannot be stopped" in study_command("stop", tmp_path)
    assert jobs.asked_to_stop(study) == ["far"]


def test_status_of_a_plain_study_needs_no_torch_and_changes_nothing(tmp_path):
    plain_study(journal(tmp_path / "study.log"))
    with (tmp_path / "study.log").open("ab") as file:
        file.write(b'{"op_code":4,"wor')  # a job is in the middle of a write
    before = (tmp_path / "study.log").read_bytes()
    words = [sys.executable, "-X", "importtime", *HF_DDP[1:], "study", "status", "study.log"]
    said = succeed(words, tmp_path, {"PYTHONIOENCODING": "ascii"})
    assert not re.search(r"\| +(torch|transformers|plotly\.graph_objs\._figure)$", said, re.M)
    assert "Goal: maximize eval_f1. Trials: 4 complete, 1 pruned, 3 failed, 1 running." in said
    assert f"Best: trial 1 scored 0.9 with rate={10 ** -(2 + 1 / 3)}, layers=4" in said
    assert re.findall(r"^  (\d) +(?:complete|pruned)", said, re.M) == ["1", "2", "0", "3", "4"]
    assert f"2 x MemoryError: 20 MiB \\x1b[2J{MARKUP} (trials 5-6)\n  1 x No cause was recorded. (trial 7)" in said
    assert "\x1b" not in said and (tmp_path / "study.log").read_bytes() == before


def test_json_is_strict(tmp_path, study_command):
    plain_study(f"sqlite:///{tmp_path}/a.db")
    status = json.loads(study_command("status", tmp_path / "a.db", "--json"), parse_constant=pytest.fail)
    assert status["version"] == 1 and status["counts"]["failed"] == 3 and status["trials"][3]["values"] == ["-inf"]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *[("rate=1e-4", 1e-4), ("layers=4", 4), ("layers=4.0", 4), (f"{MARKUP}=0", 0.0), (f"kind={MARKUP}", MARKUP)],
        *[("kind=1e-5", "1e-5"), ("kind=2e-5", 2e-5), ("kind=None", None), ("kind=null", None), ("kind=true", True)],
    ],
)
def test_add_reads_a_value_by_its_distribution(tmp_path, study_command, word, value):
    study = plain_study(journal(tmp_path / "study.log"))
    study_command("add", tmp_path, word)
    drawn = study.ask(SPACE).params[next(name for name in SPACE if word.startswith(name))]
    assert (drawn, type(drawn)) == (value, type(value))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rte=1"], "Did you mean 'rate'?"),
        (["rate", "=", "1"], "'rate' is not NAME=VALUE"),
        (["rate=0"], "a number from 1e-05 to 0.01, not '0'"),
        (["rate=0,001"], "not '0,001'"),
        (["rate=nan"], "not 'nan'"),
        (["layers=3"], "a whole number from 2 to 8, in steps of 2"),
        (["kind=other"], "takes one of '1e-5', 2e-05, None, True"),
        (["layers=2", "layers=4"], "given twice"),
    ],
)
def test_add_refuses_what_the_objective_could_not_draw(tmp_path, study_command, words, message):
    study = plain_study(journal(tmp_path / "study.log"))
    assert message in study_command("add", tmp_path, *words, code=2)
    assert len(study.trials) == 9


def test_a_storage_that_cannot_be_used_is_named_and_left_alone(tmp_path, study_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain_study(journal(Path("two.log")), "first")
    optuna.create_study(storage=journal(Path("two.log")), study_name="second")
    Path("damaged.log").write_bytes(Path("two.log").read_bytes().replace(b"\n", b"\nrubbish\n", 1))
    Path("notes.log").write_text("loss 0.3")
    Path("empty.log").touch()
    Path("nothing").mkdir()
    with sqlite3.connect("other.db") as other:
        other.execute("create table mine (a)")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    for words, message in [
        (["stop", "absent.log"], "There is no file at 'absent.log'"),
        (["status", "sqlite:///absent.db"], "There is no file at 'absent.db'"),
        (["stop", "notes.log"], "neither an Optuna journal nor"),
        (["status", "empty.log"], "holds no study yet"),
        (["status", "damaged.log"], "is damaged"),
        (["status", "other.db"], "no such table"),
        (["status", "nothing"], "holds no study"),
        (["status", "."], "several storages: 'damaged.log', 'other.db', 'two.log'"),
        (["status", "nosuch://me:secret@/db"], "Can't load plugin"),
        (["status", "postgresql://me:secret@127.0.0.1:port/db"], "is not a database URL"),
        (["status", "two.log"], "2 studies: 'first', 'second'. Choose one with --study-name"),
        (["status", "two.log", "--study_name", "frist"], "Did you mean 'first'?"),
        (["add", "two.log", "--study-name=second", "a=1"], "No trial has drawn a value yet"),
        (["report", "two.log", "--study-name=first", "--output", "two.log"], "does not end in .html"),
        (["report", "two.log", "--study-name=second", "--output", "notes.log/a.html"], "Check the path"),
    ]:
        said = study_command(*words, code=2)
        assert message in said and "secret" not in said and said.count("\n") == 1
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.figures = set(), set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        if self.lasttag not in ("script", "style"):
            self.text.append(text)
        elif call := re.search(r'Plotly.newPlot\(\s+"[\w-]+",\s+', text[:1000]):
            self.figures.append(json.JSONDecoder().raw_decode(text, call.end())[0])


def test_the_report_holds_everything_and_users_text_stays_text(tmp_path, study_command):
    plain_study(journal(tmp_path / "study.log"), MARKUP)
    study_command("report", tmp_path, "--output", tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    assert not page.tags & {"img", "b", "link"} and not page.attributes & {"src", "href", "onerror"}
    assert page.text.count(MARKUP) == 2 and "Failures by cause" in page.text  # the title and the heading
    curves, *scores, importances = page.figures
    assert {trace["name"]: trace["y"] for trace in curves}["trial 4"] == [0.1, 0.4] and curves[-1]["name"] == "trial 1"
    assert len(scores) == len(importances[0]["y"]) == len(SPACE)
    for (trace,) in scores:
        points = dict(zip(trace["hovertext"], zip(trace["y"], trace["marker"]["symbol"], strict=True), strict=True))
        assert points == {
            "trial 0": (0.5, "circle"),
            "trial 1": (0.9, "circle"),
            "trial 2": (0.7, "circle"),
            "trial 4": (0.4, "x"),
        }
    assert ["trial 4", "trial 0", "trial 2", "trial 1"] in [trace["hovertext"] for (trace,) in scores]  # best on top
    assert not re.search("<(b|img)|%{x}", str(page.figures))


@pytest.mark.parametrize(("directions", "count", "figures"), [(1, 0, 0), (1, 1, 1), (2, 6, 4)])
def test_small_studies_and_several_objectives(tmp_path, study_command, directions, count, figures):
    def objective(trial):
        rate = trial.suggest_float("rate", 0, 1)
        return [rate, -rate][:directions]

    study = optuna.create_study(storage=journal(tmp_path / "study.log"), directions=["minimize"] * directions)
    study.optimize(objective, count)
    study_command("report", tmp_path, "--output", tmp_path / "page.html")
    assert len(Page(tmp_path / "page.html").figures) == figures
    assert study_command("status", tmp_path).count("Best: trial") == min(count, 5)
