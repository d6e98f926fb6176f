"""A table of a search's trials, which changes as they run."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from optuna.trial import FrozenTrial
from tqdm import tqdm

from hf_ddp_ext import masking
from hf_ddp_ext.search.coordinator.screens import Notebook, Terminal
from hf_ddp_ext.search.messages import TrialCall
from hf_ddp_ext.search.study.describe import listed, short, step_of

_HEAD = ("trial", "state", "step", "score", "time left", "values")
_DRAW_EVERY_S = 0.2


@dataclass
class _Row:
    """What is shown of one trial."""

    state: str = "running"
    values: str = ""
    step: str = ""
    score: str = ""
    left: str = ""
    first_seen: tuple[int, float] | None = field(default=None, repr=False)
    """A step and its time, from which the pace is measured."""


class LiveTable:
    """Shows the running trials, and the last ones that have ended."""

    def __init__(self, screen: Terminal | Notebook) -> None:
        self._screen = screen
        self._rows: dict[int, _Row] = {}
        self._status = ""
        self._drawn_at = 0.0

    def begin(self, number: int) -> None:
        row = self._move_last(number)
        row.state = "running"
        row.first_seen = None
        self._draw()

    def hear(self, call: TrialCall, values: Mapping[str, object]) -> None:
        row = self._rows[call.number]
        row.values = listed(values)
        if call.name == "note_step":
            step, last = (int(str(each)) for each in call.args)
            row.first_seen = row.first_seen or (step, time.monotonic())
            first, since = row.first_seen
            row.step = f"{step} of {last}"
            if step > first:
                row.left = tqdm.format_interval((time.monotonic() - since) / (step - first) * (last - step))
        elif call.name in ("report", "report_and_judge"):
            row.score = short(call.args[0])
        is_due = time.monotonic() - self._drawn_at > _DRAW_EVERY_S  # an objective may report in a tight loop
        if call.name in ("note", "note_step") or is_due:
            self._draw()

    def end(self, trial: FrozenTrial, state: str, status: str) -> None:
        row = self._move_last(trial.number)
        row.state = state
        row.values = listed(trial.params)
        row.step = str(step_of(trial) or "")
        row.score = ", ".join(map(short, trial.values or ())) or row.score
        row.left = ""
        self._status = status
        self._draw()

    def _move_last(self, number: int) -> _Row:
        """Return a trial's row. The rows are kept in the order in which their states last changed."""
        self._rows[number] = self._rows.pop(number, _Row())
        return self._rows[number]

    def _draw(self) -> None:
        running = [number for number, row in self._rows.items() if row.state == "running"]
        ended = [number for number in self._rows if number not in running][-self._screen.most_ended_trials :]
        cells = [_HEAD]
        for number in sorted([*ended, *running]):
            row = self._rows[number]
            cells.append((str(number), row.state, row.step, row.score, row.left, masking.mask(row.values)))
        self._screen.show_table(cells, self._status)
        self._drawn_at = time.monotonic()
