"""Values as keys of the config files that a script opens. It gets an edited copy, and the file stays as it is."""

import builtins
import inspect
import io
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet
from ruamel.yaml import YAMLError

from hf_ddp_ext.patching import apply_for_good
from hf_ddp_ext.runner.script import audit
from hf_ddp_ext.runner.script.config_text import Key, TomlText, YamlText
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.source import Source

MOST_BYTES = 50_000
"""A larger file is data."""
_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_NO_SETTINGS = re.compile(
    r"(cache[^/]*|(site|dist)-packages|checkpoint-\d+)/|(^|/)(tokenizer(_config)?|vocab|special_tokens_map|added_tokens"
    r"|(adapter|generation|preprocessor)_config|trainer_state|dataset_(infos?|dict))\.json$",
    re.IGNORECASE,
)
# They read models, data and settings of their own, or only copy a file. Hydra's keys are a route of their own.
_OTHER_READERS = re.compile(
    r"(transformers(?!\.hf_argparser)|datasets|huggingface_hub|peft|tokenizers|sentence_transformers|evaluate"
    r"|accelerate|deepspeed|torch|pandas|fsspec|hydra|wandb|mlflow|optuna|shutil|tarfile|zipfile)\b"
)
_OURSELVES = re.compile(r"hf_ddp_ext\.(?!patching|runner\.script\.)")


class ConfigFiles:
    """Watches `open`. `values_for` gets each config file's path and keys, and returns the values to put in it."""

    def __init__(self, source: Source, values_for: Callable[[str, Mapping[str, Key]], Mapping[str, Value]]) -> None:
        self._source = source
        self._values_for = values_for
        self._folder = Path.cwd()
        self._copies: dict[str, bytes | None] = {}
        """Each file that has been judged, with its edited copy if it needs one."""
        self.takes_new_files = True

    def watch(self) -> None:
        audit.listen(["open", "os.rename"], self._hear)
        apply_for_good(io, "open", self.open)
        # datasets pickles a mapped function with all that it calls, so `open` must be pickled by its name.
        vars(io.open)["__reduce_ex__"] = lambda protocol: (pkgutil.resolve_name, ("io:open",))
        builtins.open = io.open
        if sys.version_info < (3, 11):
            apply_for_good(Path, "open", _open_path)

    def _hear(self, event: str, args: tuple[Any, ...]) -> None:
        """Note a file that this run writes, which therefore holds no settings of the user's."""
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event == "os.rename") and (path := _config_path(args[0 if is_write else 1])):
            self._copies[path] = None

    def open(self, original: Callable[..., IO[Any]], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        """Stand in for `open`. An opener supplies the copy, so the name and the audit event are the real file's."""
        path = _config_path(file)
        if path and set(mode) <= set("rbt") and (data := self._copy_of(path, original)):
            kwargs["opener"] = partial(_open_copy, data)
        return original(file, mode, *args, **kwargs)

    def _copy_of(self, path: str, stock_open: Callable[..., IO[bytes]]) -> bytes | None:
        readers = self._readers()
        if any(map(_OURSELVES.match, readers)):
            return None
        is_new = path not in self._copies and self.takes_new_files
        if is_new and not any(map(_OTHER_READERS.match, readers)) and self._may_hold_settings(path):
            with stock_open(path, "rb") as file:
                self._copies[path] = self._edited(path, file.read())
        return self._copies.get(path)

    def _readers(self) -> list[str]:
        """Return the modules through which the script's own code has come to open a file."""
        modules = []
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename not in self._source.parts:
            modules.append(str(frame.f_globals.get("__name__")))
            if modules[-1] == "__main__":
                break
            frame = frame.f_back
        return modules

    def _may_hold_settings(self, path: str) -> bool:
        # The folders that the project itself lies in say nothing about a file, whatever their names.
        shared = next((folder for folder in Path(path).parents if self._folder.is_relative_to(folder)), "")
        is_foreign = _NO_SETTINGS.search(Path(path.removeprefix(str(shared))).as_posix())
        return not is_foreign and os.path.isfile(path) and 0 < os.path.getsize(path) <= MOST_BYTES

    def _edited(self, path: str, data: bytes) -> bytes | None:
        encoding = str(chardet.detect(data, include_encodings=_ENCODINGS)["encoding"])
        suffix = Path(path).suffix.lower()
        try:
            text = data.decode(encoding)
            config = TomlText(text) if suffix == ".toml" else YamlText(text, is_json=suffix == ".json")
        except (ValueError, LookupError, RecursionError, YAMLError):  # the script's own reader will say what is wrong
            return None
        if "transformers_version" in config.keys:  # a model's
            return None
        values = self._values_for(path, config.keys)
        return config.edited(values).encode(encoding) if values else None


def _config_path(file: object) -> str | None:
    name = os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else ""
    return os.path.abspath(name) if name.lower().endswith(_SUFFIXES) else None


def _open_copy(data: bytes, path: object, flags: int) -> int:
    """Return a descriptor of a temporary file, which the system removes however this process ends."""
    with tempfile.TemporaryFile() as copy:
        copy.write(data)
        copy.seek(0)
        return os.dup(copy.fileno())


def _open_path(original: object, path: Path, *args: Any, **kwargs: Any) -> IO[Any]:
    return open(path, *args, **kwargs)
