"""The console of a search: one line for each finished trial and one progress bar, or else one table."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.coordinator.live_table import LiveTable
from hf_ddp_ext.search.coordinator.screens import Notebook, Terminal, in_notebook
from hf_ddp_ext.search.messages import TrialCall
from hf_ddp_ext.search.study.describe import best_trials, listed, short, step_of
from hf_ddp_ext.search.study.records import TrialRecord


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Hold back Optuna's INFO lines, which repeat ours. Any other level that the user has set is kept."""
    level = optuna.logging.get_verbosity()
    if level == logging.INFO:
        optuna.logging.set_verbosity(logging.WARNING)
    try:
        yield
    finally:
        if level == logging.INFO:
            optuna.logging.set_verbosity(level)


def wants_bar(show_progress_bar: bool | None, disable_tqdm: bool | None) -> bool:
    """Go by the search's option, or else by the trainer's argument, or else by whether a terminal is watching.

    A notebook gets its table whatever the trainer's argument is.
    """
    if show_progress_bar is not None:
        return show_progress_bar
    if in_notebook():
        return True
    return os.isatty(2) if disable_tqdm is None else not disable_tqdm


class Progress:
    """Shows a bar or a table, or with `as_lines` puts what the bar would say at the end of each trial's line."""

    def __init__(self, total: int | None, timeout: float | None, as_lines: bool, has_table: bool = False) -> None:
        self._total = total
        self._timeout = timeout
        self._began = time.monotonic()
        self._done = 0
        self._expected_s = timeout
        self._status = self._count()
        self._patcher = Patcher()
        self._has_events = has_table
        self._table: LiveTable | None = None
        self._bar: Terminal | None = None
        if as_lines:
            return
        if in_notebook():
            self._table = LiveTable(Notebook())
        elif has_table:
            self._table = LiveTable(Terminal(self._patcher))
        else:
            self._bar = Terminal(self._patcher)
            self._show_bar()

    def outlook(self) -> dict[str, float | None]:
        """Return how far this job is, for its lease. `hf-ddp study status` reads it from there."""
        return {"done": self._done, "total": self._total, "seconds_left": self._seconds_left()}

    def begin(self, number: int) -> None:
        if self._table:
            self._table.begin(number)

    def pause(self, study: optuna.Study, number: int) -> None:
        trial = study.get_trials(deepcopy=False)[number]
        if self._table:
            self._table.end(trial, "paused", self._status)
        elif self._has_events:
            logger.info(f"Trial {number} pauses at step {step_of(trial)}.")

    def hear(self, call: TrialCall, trial: optuna.Trial) -> None:
        """Show how far a trial is, so that the console moves during a long one."""
        if self._table:
            self._table.hear(call, trial.params)
        elif self._has_events and call.name == "note" and "command" in call.kwargs:
            logger.info(f"Trial {call.number} starts" + (f" with {listed(trial.params)}." if trial.params else "."))
        elif call.name == "note_step":
            self._show_bar(f"; trial {call.number} at step {call.args[0]}")

    def advance(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._done += 1
        if self._total:
            at_this_pace = (
                (time.monotonic() - self._began) / (self._done + _unfinished_work(study, trial)) * self._total
            )
            self._expected_s = at_this_pace if self._timeout is None else min(at_this_pace, self._timeout)
        left = self._seconds_left()
        self._status = f"{self._count()}, {_best(study)}"
        self._status += "" if left is None else f", {tqdm.format_interval(left)} left"
        say = logger.warning if trial.state == TrialState.FAIL else logger.info
        if self._table:
            self._table.end(trial, trial.state.name.lower(), self._status)
            if trial.state == TrialState.FAIL:
                say(_describe(trial))
        elif self._bar:
            self._show_bar()
            self._bar.write_above(say, _describe(trial))
        else:
            say(f"{_describe(trial)} [{self._status}]")

    def close(self) -> None:
        self._show_bar()
        self._patcher.close()

    def _show_bar(self, detail: str = "") -> None:
        if self._bar:
            self._bar.show_bar(self._done, self._total, self._status + detail)

    def _count(self) -> str:
        return f"{self._done} of {self._total} done" if self._total else f"{self._done} done"

    def _seconds_left(self) -> float | None:
        return None if self._expected_s is None else max(0.0, self._began + self._expected_s - time.monotonic())


def _unfinished_work(study: optuna.Study, ended: FrozenTrial) -> float:
    """Count this job's running trials as half done, and its paused ones as done, since few of those train further."""
    records = map(TrialRecord.of, study.get_trials(deepcopy=False, states=[TrialState.RUNNING]))
    job = TrialRecord.of(ended).job
    return sum(1 if record.paused else 0.5 for record in records if record.job == job)


def _describe(trial: FrozenTrial) -> str:
    params = listed(trial.params)
    end = {
        TrialState.COMPLETE: f"scored {', '.join(map(short, trial.values or ()))}",
        TrialState.PRUNED: "was pruned" + ("" if step_of(trial) is None else f" at step {step_of(trial)}"),
    }.get(trial.state, "failed")
    failure = f": {short(trial.user_attrs['failure'], 500)}" if trial.state == TrialState.FAIL else ""
    return f"Trial {trial.number} {end}" + (f" with {params}" if params else "") + failure


def _best(study: optuna.Study) -> str:
    best = best_trials(study)
    if len(study.directions) > 1:
        return f"{len(best)} best so far"
    return f"best so far {best[0].value:.4g} (trial {best[0].number})" if best else "no best yet"
