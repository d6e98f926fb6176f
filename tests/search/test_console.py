"""What a search prints: one bar, and one line for each finished trial."""

import logging
import re
import warnings
from collections import defaultdict
from types import SimpleNamespace

import datasets
import optuna
import pytest
import transformers
from optuna.trial import TrialState

from hf_ddp_ext import PruningCallback, optimize
from hf_ddp_ext.search.coordinator import progress
from toys import EVALUATING, trainer


def as_a_terminal_shows(path):
    """The lines that are left when all carriage returns and moves of the cursor have had their effect."""
    lines, row, column = defaultdict(str), 0, 0
    for part in re.split(r"(\r|\n|\x1b\[A)", path.read_bytes().decode()):
        if part == "\x1b[A":
            row -= 1
        elif part in ("\r", "\n"):
            row += part == "\n"
            column = 0
        else:
            lines[row] = lines[row][:column].ljust(column) + part + lines[row][column + len(part) :]
            column += len(part)
    return [lines[row].rstrip() for row in sorted(lines) if lines[row].strip()]


def test_one_bar_stays_below_one_line_for_each_trial(ranks):
    def body(rank):
        def objective(trial):
            rate = trial.suggest_float("rate", 0.01, 0.1)
            datasets.Dataset.from_dict({"a": [1]}).map(dict)
            list(transformers.logging.tqdm(range(2), desc="Loading weights"))
            # With the flag on, torch warns from C++ on every rank, which no bar can make way for.
            settings = {"disable_tqdm": False, "ddp_find_unused_parameters": False, **EVALUATING}
            trainer(callbacks=[PruningCallback(trial, "loss")], **settings).train()
            if rank == 0 and trial.number == 3:
                optuna.logging.get_logger("optuna.samplers").warning("a sampler speaks")
                warnings.showwarning("a library speaks", UserWarning, "library.py", 1)
                raise KeyError("two\nlines \x1b[2J")
            return rate

        optuna.logging.set_verbosity(logging.INFO)
        options = {"storage": "study.log", "load_if_exists": True, "catch": KeyError}
        optimize(lambda trial: 1, 2, **options)
        optimize(objective, 3, show_progress_bar=True, pruner=optuna.pruners.NopPruner(), **options)
        bars_are_back = transformers.logging.is_progress_bar_enabled() and not datasets.are_progress_bars_disabled()
        return optuna.logging.get_verbosity(), bars_are_back

    assert ranks.agreed(body) == (logging.INFO, True)
    lines = [line for line in as_a_terminal_shows(ranks.folder / "launch-1.log") if "gloo" not in line.lower()]
    expected = [
        r"\[hf_ddp_ext\] The search minimizes the objective's value. If higher is better, pass direction='maximize'.",
        r"\[hf_ddp_ext\] Trial 0 scored 1 \[1 of 2 done, best so far 1 \(trial 0\), 00:\d\d left\]",
        r"\[hf_ddp_ext\] Trial 1 scored 1 \[2 of 2 done.*",
        r"\[hf_ddp_ext\] Best: trial 0 scored 1",
        r"\[hf_ddp_ext\] The search minimizes the objective's value.",
        r"\[hf_ddp_ext\] Trial 2 scored \S+ with rate=\S+",
        r"\[W .*\] a sampler speaks",
        r"library.py:1: UserWarning: a library speaks",
        r"\[hf_ddp_ext\] Trial 3 failed with rate=\S+: Rank 0 .*KeyError: .*lines.*",
        r"\[hf_ddp_ext\] Trial 4 scored \S+ with rate=\S+",
        r"100%\|[^|]+\| 3 of 3 done, best so far \S+ \(trial [24]\), 00:00 left",
        r"\[hf_ddp_ext\] Best: trial [24] scored \S+ with rate=\S+(\nIts folder: .*)?(\nrate=.* edge .*)?",
    ]
    assert re.fullmatch("\n".join(expected), "\n".join(lines)), "\n".join(lines)
    assert "; trial 4 at step 1" in ranks.output


@pytest.mark.parametrize(("is_terminal", "option", "has_bar"), [(1, None, True), (1, False, False), (0, None, False)])
def test_optimize_shows_its_bar_on_a_terminal(ranks, is_terminal, option, has_bar):
    def body(rank):
        import os

        os.isatty = lambda descriptor: bool(is_terminal)
        optimize(lambda trial: 1, 1, show_progress_bar=option)

    ranks.run(body, 1)
    assert ("100%|" in ranks.output) == has_bar and "Trial 0 scored 1" in ranks.output


def test_the_time_left_allows_for_paused_and_running_trials(monkeypatch):
    study, now = optuna.create_study(), [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    console = progress.Progress(10, None, as_lines=True)
    for record in [{"job": "ours", "paused": True}] * 6 + [{"job": "ours"}] * 3 + [{"job": "another"}]:
        study.add_trial(optuna.trial.create_trial(state=TrialState.RUNNING, system_attrs={"hf_ddp_ext": record}))
    now[0] = 80.0
    console.advance(study, study.tell(8, 1.0))
    assert console.outlook() == {"done": 1, "total": 10, "seconds_left": 20.0}


@pytest.mark.parametrize(("n_trials", "total"), [(20, 3), (2, 2)])
def test_the_count_of_trials_goes_by_a_grid_that_is_smaller(ranks, n_trials, total):
    def body(rank):
        sampler = optuna.samplers.GridSampler({"x": [1, 2, 3]})
        optimize(lambda trial: trial.suggest_int("x", 1, 3), n_trials, sampler=sampler)

    ranks.run(body, 1)
    assert re.findall(r"(\d+) of (\d+) done", ranks.output) == [(str(done + 1), str(total)) for done in range(total)]


def test_a_table_stays_whole_below_the_lines_that_are_logged(ranks):
    def body(rank):
        study = optuna.create_study()
        console = progress.Progress(14, None, as_lines=False, has_table=True)
        for number in range(14):
            study.ask().suggest_categorical("note", ["{red}\x1b[2J"])
            console.begin(number)
            logging.getLogger("hf_ddp_ext").warning(f"line {number}")
            console.advance(study, study.tell(number, number))
        console.close()

    ranks.run(body, 1)
    lines = [line for line in as_a_terminal_shows(ranks.folder / "launch-1.log") if "new study" not in line]
    assert lines[:14] == [f"[hf_ddp_ext] line {number}" for number in range(14)]
    assert lines[14].split() == ["trial", "state", "step", "score", "time", "left", "values"]
    rows = [[str(number), "complete", str(number), r"note={red}\x1b[2J"] for number in range(2, 14)]
    assert [line.split() for line in lines[15:-1]] == rows
    assert lines[-1].startswith("14 of 14 done, best so far 0 (trial 0)")
