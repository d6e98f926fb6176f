"""A table of a sweep's trials that stays at the bottom of a terminal."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from optuna.trial import FrozenTrial
from tqdm import tqdm

from hf_ddp_ext.search.messages import TrialCall
from hf_ddp_ext.search.study.describe import listed, short, step_of

_MOST_ENDED = 12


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
    """Shows the running trials, and the last ones that have ended. Log lines appear above it."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._rows: dict[int, _Row] = {}
        self._status = ""
        self._live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)

    def __enter__(self) -> "LiveTable":
        self._live.start()
        return self

    def __exit__(self, *unused: object) -> None:
        self._live.stop()

    def begin(self, number: int) -> None:
        row = self._rows[number] = self._rows.pop(number, _Row())
        row.state = "running"
        row.first_seen = None

    def hear(self, call: TrialCall, values: Mapping[str, object]) -> None:
        row = self._rows[call.number]
        row.values = listed(values)
        if call.name == "note_step":
            step, last = (int(str(each)) for each in call.args)
            first, since = row.first_seen = row.first_seen or (step, time.monotonic())
            row.step = f"{step} of {last}"
            if step > first:
                row.left = tqdm.format_interval((time.monotonic() - since) / (step - first) * (last - step))
        elif call.name in ("report", "report_and_judge"):
            row.score = short(call.args[0])
        if call.name in ("note", "note_step", "report", "report_and_judge"):
            self._draw()

    def end(self, trial: FrozenTrial, state: str, status: str) -> None:
        row = self._rows[trial.number] = self._rows.pop(trial.number, _Row())
        row.state = state
        row.values = listed(trial.params)
        row.step = str(step_of(trial) or "")
        row.score = row.score if trial.value is None else short(trial.value)
        row.left = ""
        self._status = status
        self._draw()

    def _draw(self) -> None:
        from rich.table import Table
        from rich.text import Text

        running = [number for number, row in self._rows.items() if row.state == "running"]
        ended = [number for number in self._rows if number not in running][-_MOST_ENDED:]
        table = Table("trial", "state", "values", "step", "score", "time left", box=None, caption_justify="left")
        table.caption = Text(self._status)
        for number in sorted([*ended, *running]):
            row = self._rows[number]
            # As Text, a value such as "[red]" is not taken for markup.
            table.add_row(*map(Text, (str(number), row.state, row.values, row.step, row.score, row.left)))
        self._live.update(table, refresh=True)
