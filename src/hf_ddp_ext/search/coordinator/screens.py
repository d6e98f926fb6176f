"""The two places where a search can show something that changes: the bottom of a terminal, and a notebook's cell."""

import html
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tqdm import tqdm

from hf_ddp_ext.log import table
from hf_ddp_ext.patching import Patcher

_LOGGERS_WITH_HANDLERS = (None, "hf_ddp_ext", "optuna", "transformers", "datasets")

Cells = Sequence[Sequence[str]]


def in_notebook() -> bool:
    """Tell whether this process is a notebook's kernel. IPython is never imported to find out."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return any(cls.__name__ == "ZMQInteractiveShell" for cls in type(shell).__mro__)


class Terminal:
    """Lines that stay at the bottom of a terminal until `patcher` closes. Logs and warnings appear above them."""

    most_ended_trials = 12

    def __init__(self, patcher: Patcher) -> None:
        self._lines: list[tqdm[NoReturn]] = []
        patcher.callback(self._close)
        patcher.apply(warnings, "showwarning", self.write_above)
        for handler in {each for name in _LOGGERS_WITH_HANDLERS for each in logging.getLogger(name).handlers}:
            if not isinstance(handler, logging.FileHandler | logging.NullHandler):
                patcher.apply(handler, "emit", self.write_above)

    def show_bar(self, done: int, total: int | None, text: str) -> None:
        if not self._lines:
            layout = "{percentage:3.0f}%|{bar}| {desc}" if total else "{desc}"
            self._lines.append(tqdm(total=total, bar_format=layout, desc=text, dynamic_ncols=True))
        self._lines[0].n = done
        self._lines[0].set_description_str(text)

    def show_table(self, cells: Cells, caption: str) -> None:
        texts = [*table(cells).splitlines(), caption]
        while len(self._lines) < len(texts):
            self._lines.append(tqdm(bar_format="{desc}", dynamic_ncols=True))
        texts += [""] * (len(self._lines) - len(texts))
        for line, text in zip(self._lines, texts, strict=True):
            line.set_description_str(text)

    def write_above(self, write: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Take the lines off the screen while `write` runs, and draw them again below.

        It takes no lock, because the report of a hang is logged through here while other threads are stuck.
        """
        for line in self._lines:
            line.clear(nolock=True)
        write(*args, **kwargs)
        for line in self._lines:
            line.refresh(nolock=True)

    def _close(self) -> None:
        for line in self._lines:
            line.close()


class Notebook:
    """One output of the running cell, which is replaced in place."""

    most_ended_trials = 100

    def __init__(self) -> None:
        self._output: Any = None

    def show_table(self, cells: Cells, caption: str) -> None:
        from IPython.display import display

        head, *rows = cells
        body = _html_row("th", head) + "".join(_html_row("td", row) for row in rows)
        forms = {
            "text/html": f"<table>{body}</table><p>{html.escape(caption)}</p>",
            "text/plain": f"{table(cells)}\n{caption}",
        }
        if self._output is None:
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def _html_row(tag: str, cells: Sequence[str]) -> str:
    joined = "".join(f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{joined}</tr>"
