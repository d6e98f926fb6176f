"""Which of the project's files a run reads and writes.

What it reads before its score is known must not be edited while the study goes on. What it writes after its training
has begun is a result, which no other trial may be scored on. Libraries' caches are meant to be shared, so only the
project's own folders are watched, and nothing that is called a cache.
"""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

import torch

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.task import Reading, Trial, Writing
from hf_ddp_ext.search.rpc import Caller

_MOST_INPUTS = 200
_NOT_THE_PROJECTS = re.compile(
    r"(^|[\\/])(\.(?!hydra)|(site|dist)-packages|wandb[\\/]|mlruns[\\/]|mlflow\.db|hf_ddp_ext_)|cache|tfevents|\.(log|lock|tmp|pyc)$",
    re.IGNORECASE,
)
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


class ProjectFiles:
    """Listens to Python's audit events, and to the two libraries that write weights without them."""

    def __init__(self, script: Script, root: str | None) -> None:
        own = [] if script.is_module else [script.home]
        self._folders = [os.path.join(folder, "") for folder in (os.getcwd(), *own, *filter(None, [root]))]
        self._pid = os.getpid()
        self._script = script
        self._read: dict[str, None] = {}
        self._inputs: list[str] = []
        self._written: set[str] = set()
        self._made: set[str] = set()
        self._has_trained = self._is_training = False
        self._is_busy = threading.local()
        self._trial: Trial | None = None
        self._foreign: str | None = None
        self._refusal: SearchRefused | None = None
        self.model_folder: str | None = None
        """Where the script has last saved weights, after training."""
        sys.addaudithook(self._hear)
        apply_for_good(torch, "save", self.save)
        when_imported("safetensors.torch", self._patch_safetensors)

    def share_with_other_trials(self, trial: Trial, caller: Caller) -> None:
        self._trial = trial
        self._caller = caller
        self._own_folder = os.path.join(trial.root, trial.folder, "")

    @contextmanager
    def in_training(self) -> Iterator[None]:
        self.before_scoring()
        self._has_trained = self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def before_scoring(self) -> None:
        """What follows decides the score, so the files that have been read so far count."""
        self._inputs = list(self._read)
        if self._foreign:
            self._refusal = SearchRefused(
                f"{self._script.name} reads {self._foreign}, which another trial has written, so this trial's score "
                "would not be its own. Let the script keep that under its trainer's args.output_dir, which is "
                "different for each trial. If it is only a cache, put it in a folder that has 'cache' in its name."
            )
        self.raise_if_refused()

    def raise_if_refused(self) -> None:
        """The script may have caught the exception."""
        if self._refusal:
            raise self._refusal

    def inputs(self) -> tuple[list[str], list[str]]:
        """Return the code and the files that the score depends on, and what was written before the training."""
        files = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
        code = [file for file in files if isinstance(file, str) and file.endswith(".py") and self._watches(file)]
        script = [str(self._script.path)] if self._script.path else []
        found = dict.fromkeys([*script, *code, *self._inputs])
        return [path for path in found if path not in self._written], sorted(self._made)[:_MOST_INPUTS]

    def _watches(self, path: str) -> bool:
        if self._trial and path.startswith(self._own_folder):
            return False
        inside = [path[len(folder) :] for folder in self._folders if path.startswith(folder)]
        is_ours = path.startswith((os.path.join(sys.prefix, "lib"), str(Path(__file__).parents[2])))
        return bool(inside) and not is_ours and not _NOT_THE_PROJECTS.search(min(inside, key=len))

    # Events.

    def _hear(self, event: str, args: tuple[object, ...]) -> None:
        if event == "open" and isinstance(flags := args[2], int):
            writes = bool(flags & (os.O_WRONLY | os.O_RDWR))
            self._note(args[0], "append" if flags & os.O_APPEND else "write" if writes else "read")
        elif event == "os.rename":
            self._note(args[1], "write")
        elif event == "os.symlink":
            self._note(args[1], "folder")
        elif event in ("os.mkdir", "shutil.rmtree"):
            self._note(args[0], "folder")

    def save(self, original: Callable[..., None], obj: object, f: object, *args: object, **kwargs: object) -> None:
        self._note(f, "write")
        original(obj, f, *args, **kwargs)

    def _patch_safetensors(self, module: ModuleType) -> None:
        apply_for_good(module, "serialize_file", self.serialize)
        apply_for_good(module, "safe_open", self.open_tensors)

    def serialize(
        self, original: Callable[..., None], tensors: object, name: object, *args: object, **kw: object
    ) -> None:
        self._note(name, "write")
        original(tensors, name, *args, **kw)

    def open_tensors(self, original: Callable[..., object], name: object, *args: object, **kwargs: object) -> object:
        self._note(name, "read")
        return original(name, *args, **kwargs)

    def _note(self, name: object, action: str) -> None:
        """A loader's workers have no way to the coordinator, so they are not followed."""
        if not isinstance(name, str | os.PathLike) or os.getpid() != self._pid or vars(self._is_busy):
            return
        vars(self._is_busy)["busy"] = True
        try:
            path = os.path.abspath(name)
            is_weights = action == "write" and path.endswith(_WEIGHTS) and not path.endswith("training_args.bin")
            if is_weights and self._has_trained and "checkpoint-" not in path:
                self.model_folder = os.path.dirname(path)
            if self._watches(path):
                self._note_read(path) if action == "read" else self._note_write(path, action)
        finally:
            vars(self._is_busy).clear()

    def _note_write(self, path: str, action: str) -> None:
        is_new = path not in self._written
        self._written.add(path)
        if not self._has_trained or action == "append":
            self._made.update([] if action == "folder" else [path])
        elif (
            self._trial
            and is_new
            and not (action == "folder" and (self._is_training or self._own_folder.startswith(path)))
        ):
            while not self._caller.call(Writing(self._trial.order.number, path, self._is_training, action == "folder")):
                jobs.current().progress()
                time.sleep(0.1)

    def _note_read(self, path: str) -> None:
        if path in self._read or not os.path.isfile(path):
            return
        if trial := self._trial:
            with suppress(OSError):
                is_own = path in self._made
                may_be_a_result = not is_own and (path in trial.outputs or os.path.getmtime(path) > trial.sweep_began)
                is_in_a_trial = re.match(r"[\\/]run-\d", path.removeprefix(trial.root)) and path.startswith(trial.root)
                if is_in_a_trial or (may_be_a_result and self._caller.call(Reading(trial.order.number, path))):
                    self._foreign = self._foreign or path
                    return
        if len(self._read) < _MOST_INPUTS and not path.endswith(".py"):
            self._read[path] = None
