"""Starting a child quickly, and leaving nothing of it behind."""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import forkserver

import psutil

from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.agent import environment, preload
from hf_ddp_ext.runner.child import entry
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.task import ChildTask, Surroundings

_ALWAYS = ("hf_ddp_ext.arguments", entry.__name__, "hf_ddp_ext.trials.scoring.scorer", "torch._dynamo")


class Child:
    """One run of the script, in a process group of its own."""

    def __init__(self, method: str, task: ChildTask, surroundings: Surroundings) -> None:
        context = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        lifeline, self._lifeline = context.Pipe(duplex=False)
        arguments = (task, surroundings, theirs, lifeline)
        self.process = context.Process(target=entry.main, args=arguments, name="MainProcess")  # type: ignore[attr-defined]
        self.process.start()
        theirs.close()
        lifeline.close()
        self._descendants: set[psutil.Process] = set()

    def note_descendants(self) -> None:
        """Remember the child's descendants. After its death, nothing leads to those that left its process group."""
        with suppress(psutil.Error):
            self._descendants = {each for each in self._descendants if each.is_running()}
            self._descendants.update(psutil.Process(self.process.pid).children(recursive=True))

    def end(self) -> None:
        if self.process.is_alive():
            self.note_descendants()
            self.process.kill()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        self.process.join()
        self.process.close()
        self.connection.close()
        self._lifeline.close()


class Starter:
    """Forks children from a server that has imported the script's libraries. Where that cannot work, it spawns them."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        imports = {module: names for script in scripts for module, names in Source(script).imports().items()}
        safe = set(preload.SAFE).difference(*(preload.hidden_by(script.home) for script in scripts))
        # The scripts that TRL ships are not libraries.
        libraries = [name for name in imports if name.partition(".")[0] in safe and not name.startswith("trl.scripts")]
        self._preloaded = {module: imports[module] for module in libraries}
        self._preloaded |= {module: [] for module in _ALWAYS}
        # macOS's libraries do not survive a fork, and Unsloth must be imported before transformers.
        self._method = "forkserver" if sys.platform == "linux" and "unsloth" not in imports else "spawn"
        self._early: dict[str, str] = {}
        self._start_server()

    def restart(self, early_variables: Mapping[str, str], cannot_fork: bool) -> None:
        """Load the libraries again, under the variables that the script sets before it imports them."""
        self.close()
        self._early |= early_variables
        self._method = "spawn" if cannot_fork else self._method
        self._start_server()

    def _start_server(self) -> None:
        if self._method == "forkserver":
            multiprocessing.set_forkserver_preload([preload.__name__])
            with self._environment({preload.VARIABLE: json.dumps(self._preloaded)}):
                forkserver.ensure_running()

    def start(self, task: ChildTask, surroundings: Surroundings) -> Child:
        """Start a child. It waits for as long as the server is still importing."""
        self._start_server()  # in case it has been killed
        with self._environment({}):
            return Child(self._method, task, replace(surroundings, loaded_with=self._early))

    @contextmanager
    def _environment(self, more: Mapping[str, str]) -> Iterator[None]:
        """Set a child's variables for a while. With one hash seed, a set of labels has one order in all runs."""
        before = dict(os.environ)
        wanted = {"PYTHONHASHSEED": "0"} | environment.without_launcher(before) | self._early | dict(more)
        entry.set_environment(wanted)
        try:
            yield
        finally:
            entry.set_environment(before)

    def close(self) -> None:
        if self._method == "forkserver":
            compat.stop_fork_server()
