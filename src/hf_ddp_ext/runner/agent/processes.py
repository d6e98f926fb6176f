"""Starting a child quickly, and leaving nothing of it behind."""

import json
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import forkserver

import psutil

from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.agent import environment, preload
from hf_ddp_ext.runner.child import entry
from hf_ddp_ext.runner.script.source import Source
from hf_ddp_ext.runner.task import Task

# Other libraries may parse flags, start threads or take a device as they are imported.
_SAFE_TO_PRELOAD = (
    *("torch", "torchvision", "numpy", "scipy", "pandas", "sklearn", "transformers", "accelerate", "datasets"),
    *("tokenizers", "peft", "trl", "sentence_transformers", "evaluate", "wandb", "mlflow", "hydra"),
)
_ALWAYS = ("hf_ddp_ext.arguments", entry.__name__, "hf_ddp_ext.runner.child.scoring", "torch._dynamo")


class Child:
    """One run of the script, in a process group of its own."""

    def __init__(self, method: str, task: Task, variables: Mapping[str, str], loaded_with: Mapping[str, str]) -> None:
        context = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        lifeline, self._lifeline = context.Pipe(duplex=False)
        arguments = (task, dict(variables), dict(loaded_with), theirs, lifeline)
        self.process = context.Process(target=entry.main, args=arguments, name="MainProcess")  # type: ignore[attr-defined]
        self.process.start()
        theirs.close()
        lifeline.close()
        self._descendants: set[psutil.Process] = set()

    def note_descendants(self) -> None:
        """Once the child has died, nothing else would lead to those that have left its process group."""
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

    def __init__(self, source: Source) -> None:
        imports = source.imports()
        self._preloaded = {module: names for module, names in imports.items() if _is_safe(module)}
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

    def start(self, task: Task, variables: Mapping[str, str]) -> Child:
        """It waits for as long as the server is still importing."""
        self._start_server()  # in case it has been killed
        with self._environment({}):
            return Child(self._method, task, variables, self._early)

    @contextmanager
    def _environment(self, more: Mapping[str, str]) -> Iterator[None]:
        """With one hash seed, a set of labels has the same order on all ranks and in all trials."""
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


def _is_safe(module: str) -> bool:
    """The scripts that TRL ships are not libraries."""
    return module.partition(".")[0] in _SAFE_TO_PRELOAD and not module.startswith("trl.scripts")
