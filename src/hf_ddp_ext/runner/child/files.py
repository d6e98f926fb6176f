"""Hearing of each file that a run reads or changes, before it does.

Changes go on the undo list. What the run reads of the project before its score is known must not be edited while the
study goes on, and must not be another run's result.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import NoReturn
from urllib.parse import urlsplit
from urllib.request import url2pathname

from hf_ddp_ext.errors import SearchRefused
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.child.scope import Scope
from hf_ddp_ext.runner.script import audit
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.undo import undo_list
from hf_ddp_ext.runner.undo.recorder import Change, Recorder, Writer

_MOST_LISTED = 200
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_NOT_THE_MODEL = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")
_EDITS = ("os.chmod", "os.chown", "os.utime", "os.truncate")
_UNLINKS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "shutil.rmtree")
_BESIDE_A_DATABASE = ("", "-journal", "-wal", "-shm")
_TOKENIZER_FILES = ("vocab.json", "merges.txt", "vocab.txt", "unigram.json")


class RunFiles:
    """Listens to Python's audit events, and to the libraries that write without them. `stop` ends the run."""

    def __init__(self, script: Script, writer: Writer, scope: Scope, stop: Callable[[Exception], NoReturn]) -> None:
        self._script = script
        self._writer = writer
        self._recorder = Recorder(writer)
        self._stop = stop
        self.scope = scope
        self._pid = os.getpid()
        self._read: dict[str, None] = {}
        self._inputs: list[str] = []
        self._written: dict[str, bool] = {}
        """For each changed path, whether a training had begun."""
        self._foreign: str | None = None
        self._stage: undo_list.Stage = "preparing"
        self._has_trained = False
        self._is_training = False
        self._thread = threading.local()
        self._enter("preparing")
        audit.listen(["open", "sqlite3.connect", *_EDITS, *_UNLINKS], self._hear)
        when_imported("torch.serialization", self._patch_torch)
        when_imported("safetensors.torch", self._patch_safetensors)
        when_imported("safetensors.numpy", self._patch_safetensors)
        when_imported("tokenizers", self._patch_tokenizers)
        when_imported("datasets.arrow_dataset", lambda m: apply_for_good(m, "iflatmap_unordered", self.write_shards))

    # The stages of a run.

    @contextmanager
    def in_training(self) -> Iterator[None]:
        self.before_scoring()
        self._has_trained = True
        self._enter("training")
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False

    def before_scoring(self) -> None:
        """Take the files read so far for the score's inputs, and stop if one of them is another run's."""
        self._inputs = list(self._read)
        if self._foreign:
            self._stop(SearchRefused(self._foreign))

    def _enter(self, stage: undo_list.Stage) -> None:
        self._stage = stage
        with self._unheard():
            self._recorder.enter(stage, while_waiting=lambda: jobs.current().progress())

    # What the run has done.

    def inputs(self) -> list[str]:
        """Return the project's code and files that the score depends on."""
        files = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
        code = [file for file in files if isinstance(file, str) and file.endswith(".py") and self.scope.is_input(file)]
        script = [str(self._script.path)] if self._script.path else []
        return list(dict.fromkeys([*script, *code, *self._inputs]))

    def rewritten(self) -> list[str]:
        """Return the files that the run has both read and changed. The final run will change them for good."""
        return [path for path in self._read if os.path.realpath(path) in self._written]

    def is_own(self, path: str) -> bool:
        """Tell whether any rank of this run has written a file."""
        path = os.path.realpath(path)
        with self._unheard():
            return path in self._written or self.scope.is_in_own_folder(path) or self._recorder.has_written(path)

    def results(self) -> list[str]:
        """Return the files that the run has written since it began to train, with the model's weights first."""
        found = [path for path, is_result in self._written.items() if is_result and os.path.isfile(path)]
        found.sort(key=lambda path: (is_weights(path), "checkpoint-" not in path, os.path.getmtime(path)))
        return found[::-1][:_MOST_LISTED]

    # Events.

    @contextmanager
    def _unheard(self) -> Iterator[None]:
        before = getattr(self._thread, "is_busy", False)
        self._thread.is_busy = True
        try:
            yield
        finally:
            self._thread.is_busy = before

    def _hear(self, event: str, args: tuple[object, ...]) -> None:
        if getattr(self._thread, "is_busy", False) or not isinstance(args[0], str | bytes | os.PathLike):
            return
        try:
            with self._unheard():
                for path, change in self._changes(event, os.fsdecode(args[0]), args):
                    self._before_change(path, change, takes_turn=event != "os.mkdir" and change != "edit")
        except SearchRefused as refusal:
            self._stop(refusal)

    def _changes(self, event: str, name: str, args: tuple[object, ...]) -> list[tuple[str, Change]]:
        """Return the paths that an event is about to change."""
        if event == "open":
            flags = args[2] if isinstance(args[2], int) else 0
            if not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
                self._before_reading(os.path.abspath(name))
            elif not (os.path.isdir(name) or (flags & os.O_EXCL and os.path.lexists(name))):
                return [(os.path.realpath(name), "replace" if flags & os.O_TRUNC else "edit")]
        elif event == "sqlite3.connect":  # its writes are not heard, so a connection that may write counts as one
            if (database := _writable_database(name)) and not self.scope.is_ours(database):
                return [(database + ending, "edit") for ending in _BESIDE_A_DATABASE]
        elif event in _EDITS:
            return [(os.path.realpath(name), "edit")] if os.path.isfile(name) else []
        elif event == "os.rename":
            source, target = _resolved(name, args[2]), _resolved(args[1], args[3])
            return [(path, "unlink") for old in _tree(source) for path in (old, target + old[len(source) :])]
        elif event in ("os.link", "os.symlink"):
            return [(_resolved(args[1], args[-1]), "unlink")]
        elif event == "shutil.rmtree":
            return [(path, "unlink") for path in _tree(_resolved(name, args[1] if len(args) > 1 else None))]
        elif os.path.lexists(path := _resolved(name, args[-1])) != (event == "os.mkdir"):
            return [(path, "unlink")]
        return []

    def _before_change(self, path: str, change: Change, takes_turn: bool) -> None:
        if self.scope.is_ours(path):
            raise SearchRefused(
                f"{self._script.name} would change or remove {path}, which holds the study or your own files. Give the "
                "script an output folder that holds neither the project nor the study, or move the study."
            )
        if not self.scope.is_kept(path):
            self._written |= {path: self._has_trained} if is_weights(path) else {}
            return
        if takes_turn and not self._is_training and os.getpid() == self._pid:
            stage: undo_list.Stage = "writing results" if self._has_trained else "writing before training"
            if stage != self._stage:
                self._enter(stage)
        self._recorder.before_change(path, change, self._has_trained)
        self._written[path] = self._has_trained

    def _before_reading(self, path: str) -> None:
        if path.endswith((".py", ".pyc", ".so")) or os.getpid() != self._pid or not os.path.isfile(path):
            return
        real = os.path.realpath(path)
        name = self._script.name
        if not self.scope.is_kept(real):
            return
        if self._writer.keep_in is not None and (self._recorder.before_reading(real) or self.scope.is_in_a_trial(real)):
            self._foreign = self._foreign or (
                f"{name} reads {path}, which another trial has written, so this trial's score would not be its own. "
                "Let the script keep that under its trainer's args.output_dir, or run one trial at a time. If it is "
                "only a cache, put it in a folder that has 'cache' in its name."
            )
        elif self._is_earlier_model(real):
            self._foreign = self._foreign or (
                f"{name} loads {path} after it has trained, but an earlier run has left that file, so the score would "
                "not be this trial's. Move that run's files out of the output folder."
            )
        elif self.scope.is_input(path) and len(self._read) < _MOST_LISTED and not self.is_own(real):
            self._read[path] = None

    def _is_earlier_model(self, path: str) -> bool:
        """Tell whether these are an earlier run's weights. The model that this run began from may be loaded again."""
        is_loaded_late = self._has_trained and self._writer.keep_in is not None and is_weights(path)
        if not (is_loaded_late and self.scope.is_in_output_dir(path)) or self.is_own(path):
            return False
        return path not in map(os.path.realpath, self._inputs)

    # Libraries that write without an audit event.

    def _patch_torch(self, module: ModuleType) -> None:
        apply_for_good(module, "_open_zipfile_writer", partial(self.write_natively, 0))
        when_imported("torch.jit._script", self._patch_script_modules)

    def _patch_script_modules(self, module: ModuleType) -> None:
        apply_for_good(module.RecursiveScriptModule, "save", partial(self.write_natively, 1))

    def _patch_safetensors(self, module: ModuleType) -> None:
        apply_for_good(module, "serialize_file", partial(self.write_natively, 1))
        apply_for_good(module, "safe_open", self.read_natively)

    def _patch_tokenizers(self, module: ModuleType) -> None:
        apply_for_good(module.Tokenizer, "save", partial(self.write_natively, 1))
        apply_for_good(module.models.Model, "save", self.write_vocabulary)
        when_imported("transformers.modeling_utils", lambda m: apply_for_good(m, "safe_open", self.read_natively))

    def write_natively(self, place: int, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Record a path before it is written. `place` is its position among the arguments, unless it has a name."""
        name = args[place] if len(args) > place else kwargs.get("path", kwargs.get("f"))
        self._hear("open", (name, "w", os.O_WRONLY | os.O_TRUNC))
        return original(*args, **kwargs)

    def write_vocabulary(
        self, original: Callable[..., object], model: object, folder: str, *args: str | None, **kwargs: str | None
    ) -> object:
        prefix = next(filter(None, [*args, *kwargs.values()]), None)
        for name in _TOKENIZER_FILES:
            self._hear("open", (os.path.join(folder, f"{prefix}-{name}" if prefix else name), "a", os.O_WRONLY))
        return original(model, folder, *args, **kwargs)

    def write_shards(
        self,
        original: Callable[..., object],
        *args: object,
        kwargs_iterable: Iterable[dict[str, object]],
        **kwargs: object,
    ) -> object:
        """Record the shards of `save_to_disk`. With `num_proc`, spawned workers write them, which have no hook."""
        shards = list(kwargs_iterable)
        for name in (str(shard["fpath"]) for shard in shards if "fpath" in shard):
            if "://" not in name:
                self._hear("open", (os.path.expanduser(name), "w", os.O_WRONLY | os.O_TRUNC))
        return original(*args, kwargs_iterable=shards, **kwargs)

    def read_natively(self, original: Callable[..., object], name: object, *args: object, **kwargs: object) -> object:
        self._hear("open", (name, "r", os.O_RDONLY))
        return original(name, *args, **kwargs)


def is_weights(path: str) -> bool:
    return path.endswith(_WEIGHTS) and not os.path.basename(path).startswith(_NOT_THE_MODEL)


def _writable_database(name: str) -> str | None:
    """Return the file that `sqlite3.connect` opens for a name or a URI, unless it is only to be read."""
    uri = urlsplit(name)
    path = url2pathname(uri.path) if uri.scheme == "file" else name
    is_harmless = path in ("", ":memory:") or re.search(r"mode=(ro|memory)\b|immutable=1", uri.query)
    return None if is_harmless else os.path.realpath(path)


def _resolved(name: object, folder_descriptor: object) -> str:
    """Resolve the links that lead to a path, but not the path itself, which a removal or a rename does not follow."""
    path = os.fsdecode(name)  # type: ignore[arg-type]
    if isinstance(folder_descriptor, int) and folder_descriptor >= 0:
        path = os.path.join(f"/proc/self/fd/{folder_descriptor}", path)
    folder, last = os.path.split(path.rstrip("/" + os.sep) or path)
    return os.path.realpath(path) if last in (".", "..") else os.path.join(os.path.realpath(folder), last)


def _tree(path: str) -> list[str]:
    """Return a path and all that lies below it."""
    walk = () if os.path.islink(path) else os.walk(path)
    below = [os.path.join(folder, name) for folder, folders, files in walk for name in (*folders, *files)]
    return [path, *below] if os.path.lexists(path) else []
