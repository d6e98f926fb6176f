"""The console of a search: one line for each finished trial, and one progress bar."""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm.auto import tqdm

from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.coordinator.live_table import LiveTable
from hf_ddp_ext.search.messages import TrialCall
from hf_ddp_ext.search.study.describe import best_trials, listed, short, step_of
from hf_ddp_ext.search.study.records import TrialRecord

_LOGGERS_WITH_HANDLERS = (None, "hf_ddp_ext", "optuna", "transformers", "datasets")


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
    """Go by the search's option, or else by the trainer's argument, or else by whether a terminal is watching."""
    if show_progress_bar is not None:
        return show_progress_bar
    return os.isatty(2) if disable_tqdm is None else not disable_tqdm


class Progress:
    """Shows a bar, or with `as_lines` puts what the bar would say at the end of each trial's line."""

    def __init__(self, total: int | None, timeout: float | None, as_lines: bool, has_table: bool = False) -> None:
        self._total = total
        self._timeout = timeout
        self._began = time.monotonic()
        self._done = 0
        self._expected_s = timeout
        self._status = self._count()
        self._patcher = Patcher()
        self._has_events = has_table
        self._table = self._patcher.enter_context(LiveTable()) if has_table and not as_lines else None
        as_lines |= has_table
        layout = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}"
        self._bar = None if as_lines else tqdm(total=total, bar_format=layout, desc=self._status, dynamic_ncols=True)
        if self._bar is not None:
            self._patcher.apply(warnings, "showwarning", self._show_warning)
            for handler in {each for name in _LOGGERS_WITH_HANDLERS for each in logging.getLogger(name).handlers}:
                if not isinstance(handler, logging.FileHandler | logging.NullHandler):
                    self._patcher.apply(handler, "emit", self._above_the_bar)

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
        elif self._bar is not None and call.name == "note_step":
            self._bar.set_description_str(f"{self._status}; trial {call.number} at step {call.args[0]}")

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
            return
        if self._bar is None:
            say(f"{_describe(trial)} [{self._status}]")
            return
        self._bar.n = self._done
        self._bar.set_description_str(self._status, refresh=False)
        self._above_the_bar(say, _describe(trial))

    def close(self) -> None:
        self._patcher.close()
        if self._bar is not None:
            self._bar.set_description_str(self._status, refresh=False)
            self._bar.close()

    def _count(self) -> str:
        return f"{self._done} of {self._total} done" if self._total else f"{self._done} done"

    def _seconds_left(self) -> float | None:
        return None if self._expected_s is None else max(0.0, self._began + self._expected_s - time.monotonic())

    def _show_warning(self, original: Callable[..., object], *args: object, **kwargs: object) -> None:
        self._above_the_bar(original, *args, **kwargs)

    def _above_the_bar(self, write: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Take the bar off the screen while `write` runs, and draw it again below.

        It takes no lock, because the report of a hang is logged through here while other threads are stuck.
        """
        assert self._bar is not None
        self._bar.clear(nolock=True)
        write(*args, **kwargs)
        self._bar.refresh(nolock=True)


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
