"""Running a script again and again in one process, each time as if the process were new."""

import argparse
import logging
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NoReturn

from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.trainer.data.random_state import RandomState

# Training arguments write these, and read them again as their defaults.
_SETTINGS = ("ACCELERATE_", "FSDP_")
_LIBRARIES = ("hf_ddp_ext", "transformers")


class ScriptError(RuntimeError):
    """The script has exited with an error, which in a sweep must not end the process."""


def run(script: Script, arguments: Sequence[str]) -> None:
    """Run the script, and undo what it would otherwise pass on to its next run."""

    def refuse(parser: argparse.ArgumentParser, message: str) -> NoReturn:
        raise ScriptError(f"The script refused its flags: {message}")

    with Patcher() as patcher:
        patcher.callback(os.chdir, os.getcwd())
        patcher.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        patcher.callback(_finish_wandb_run)
        for log in (logging.getLogger(), logging.getLogger("__main__")):
            patcher.enter_context(_restoring_handlers(log))
        patcher.enter_context(_restoring_settings())
        patcher.enter_context(_forgetting_own_modules(script))
        patcher.enter_context(RandomState.preserved())  # so that an unseeded split of the data is the same each time
        patcher.set(argparse.ArgumentParser, "error", refuse)
        multiprocessing.set_start_method(None, force=True)  # a process may otherwise choose only once
        try:
            script.run(arguments)
        except SystemExit as stop:
            if isinstance(stop, Preempted):
                raise
            if stop.code:
                raise ScriptError(f"The script called sys.exit({stop.code!r}).") from stop


def _finish_wandb_run() -> None:
    """Trainer leaves that to the end of the process, so the next trial would log into the same run."""
    if active := getattr(sys.modules.get("wandb"), "run", None):
        active.finish()


@contextmanager
def _restoring_handlers(log: logging.Logger) -> Iterator[None]:
    """`logging.basicConfig` does nothing once there is a handler, so all trials would log into one file."""
    before = list(log.handlers)
    level = log.level
    try:
        yield
    finally:
        for handler in set(log.handlers) - set(before):
            handler.close()
        log.handlers[:] = before
        log.setLevel(level)


@contextmanager
def _restoring_settings() -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    try:
        yield
    finally:
        for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _forgetting_own_modules(script: Script) -> Iterator[None]:
    """The modules beside a script are imported anew, since they may parse its flags or keep a model."""
    before = set(sys.modules)
    home = Path(script.home)
    try:
        yield
    finally:
        packages: dict[str, dict[str, str]] = {}
        for name in set(sys.modules) - before:
            # An attribute of a lazy module could start an import.
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            packages.setdefault(name.partition(".")[0], {})[name] = file if isinstance(file, str) else ""
        for package, files in packages.items():
            places = (str(home / f"{package}.py"), f"{home / package}{os.sep}")
            is_own = package not in _LIBRARIES and any(file.startswith(places) for file in files.values())
            if is_own and not any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files.values()):
                for name in files:
                    del sys.modules[name]
