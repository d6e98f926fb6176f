"""The IPython that a notebook's cells see. It keeps no history, opens no window, and lets every exception pass."""

import ast
import asyncio
import atexit
import inspect
import linecache
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config


class Translator(TransformerManager):
    """Turns a cell into Python, with each statement on the line that it had."""

    def do_one_token_transform(self, lines: list[str]) -> tuple[bool, list[str]]:
        """Transform one command, with a blank line for each line that IPython has joined after a backslash."""
        has_changed, new = super().do_one_token_transform(lines)
        after = next((n for n, (old, now) in enumerate(zip(lines, new, strict=False), 1) if old != now), 0)
        return has_changed, [*new[:after], *["\n"] * (len(lines) - len(new)), *new[after:]]


class Shell(InteractiveShell):
    """Runs cells in the module that it was started with."""

    system = InteractiveShell.system_raw  # `!` lines write straight to this process's output

    @classmethod
    def start(cls, main: ModuleType) -> "Shell":
        os.environ["MPLBACKEND"] = "agg"
        if "matplotlib" in sys.modules:  # it has read the variable already
            sys.modules["matplotlib"].use("agg")
        config = Config(HistoryManager={"enabled": False}, InteractiveShell={"display_page": True})
        with tempfile.TemporaryDirectory() as folder:
            shell = cls.instance(config=config, ipython_dir=folder, user_module=main)
        shell.db = {}  # %cd and %store would write into that folder
        atexit.unregister(shell.atexit_operations)  # it would empty the module before the script's own exit handlers
        for name in ("exit", "quit", "open"):  # Python's own must be used
            vars(main).pop(name, None)
        shell.compile.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return shell

    def execute(self, filename: str, text: str, tree: ast.Module) -> None:
        """Run one cell. Tracebacks and `inspect` find its text under that name."""
        linecache.cache[filename] = (len(text), None, [f"{line}\n" for line in text.split("\n")], filename)
        code = self.compile(tree, filename, "exec")
        result = eval(code, self.user_global_ns)
        if code.co_flags & inspect.CO_COROUTINE:
            asyncio.run(result)

    def init_virtualenv(self) -> None:
        """Leave the import path as it is."""

    def showtraceback(self, *args: object, **kwargs: object) -> None:
        """Raise the exception that a magic such as `%run` has caught, and would only print."""
        raise

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Stand for `%%time`."""
        began = time.perf_counter()
        yield
        print(f"Wall time: {time.perf_counter() - began:.3g} s")

    @contextmanager
    def capturing(self, options: str) -> Iterator[None]:
        """Stand for `%%capture`, which may name a variable for the output."""
        words = options.split()
        with capture_output(*(f"--no-{kind}" not in words for kind in ("stdout", "stderr", "display"))) as output:
            yield
        self.user_ns.update({word: output for word in words if word.isidentifier()})
