"""The script's command line: the file's `command`, and a trial's values written as flags."""

import json
import os
import re
import shlex
import sys
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.runner.script.flags import Value, as_text
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep_file import launchers
from hf_ddp_ext.runner.sweep_file.document import Section
from hf_ddp_ext.runner.sweep_file.launchers import LauncherSettings

_MACROS = (
    *("${args}", "${args_no_boolean_flags}", "${args_no_hyphens}", "${args_no_equals}", "${args_json}"),
    *("${args_json_file}", "${args_append_hydra}", "${args_override_hydra}"),
)
_PREFIXES = {"${args_no_hyphens}": "", "${args_append_hydra}": "+", "${args_override_hydra}": "++"}
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")
_CLASS_FIELD = re.compile(r"[A-Z]\w*\.\w+")


@dataclass
class Command:
    """The script, its fixed arguments, and what the file says about how it takes values."""

    script: Script | None = None
    arguments: list[str] = field(default_factory=list)
    macro: str | None = None
    """With none, or with `${args}`, each value goes by the first route that the script has."""
    launch: LauncherSettings = field(default_factory=LauncherSettings)
    place: int = 0
    """Where the macro stood among the arguments."""

    @classmethod
    def read(cls, top: Section) -> "Command":
        program = top.text("program") if "program" in top else None
        if "command" not in top:
            return cls(Script(program) if program else None)
        words = [_VARIABLE.sub(_variable, as_text(word)) for word in top.entries("command")]
        launch = launchers.take(words)
        first, *arguments = words or [""]
        if "${program}" in arguments or not (launch.is_module or first == "${program}" or first.endswith(".py")):
            raise SweepFileError(
                f"command starts {first!r}, which we cannot see into. Name the Python script that it runs, as in "
                "[python, train.py, '${args}']."
            )
        for word in arguments:
            if word.startswith("${") and word not in _MACROS:
                raise SweepFileError(f"{word!r} in command is not supported.{nearest(word, _MACROS)}")
        macros = [word for word in arguments if word in _MACROS]
        if len(macros) > 1:
            raise SweepFileError(f"command has both {macros[0]} and {macros[1]}. Keep one.")
        name = program if first == "${program}" else first
        macro = macros[0] if macros and macros != ["${args}"] else None
        fixed = [word for word in arguments if word not in _MACROS]
        place = arguments.index(macro) if macro == "${args_json}" or macro == "${args_json_file}" else len(fixed)
        return cls(Script(name, launch.is_module) if name else None, fixed, macro, launch, place)

    @property
    def dashes(self) -> str:
        return "" if self.macro in _PREFIXES else "--"

    def given(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Return the values that the macro puts among the arguments."""
        return {name: value for name, value in values.items() if self.macro and not _CLASS_FIELD.fullmatch(name)}

    def words(self, values: Mapping[str, Value], json_file: str) -> list[str]:
        """Return the script's arguments. With `${args_json_file}`, `write_json` must write that file."""
        given = self.given(values)
        if self.macro in ("${args_json}", "${args_json_file}"):
            word = as_text(dict(given)) if self.macro == "${args_json}" else json_file
            return [*self.arguments[: self.place], word, *self.arguments[self.place :]]
        return [*self.arguments, *(word for name, value in given.items() for word in self._words_for(name, value))]

    def _words_for(self, name: str, value: Value) -> list[str]:
        if self.macro == "${args_no_equals}":
            return [f"--{name}", as_text(value)]
        if self.macro == "${args_no_boolean_flags}" and isinstance(value, bool):
            return [f"--{name}"] if value else []
        return [f"{_PREFIXES.get(self.macro or '', '--')}{name}={as_text(value)}"]

    def write_json(self, values: Mapping[str, Value], json_file: str) -> None:
        """Write the values' file, if the command takes one. Several ranks may do so at once."""
        if self.macro == "${args_json_file}":
            Path(json_file).parent.mkdir(parents=True, exist_ok=True)
            own = Path(f"{json_file}.{uuid.uuid4().hex}")
            own.write_text(json.dumps(self.given(values)), encoding="utf-8")
            own.replace(json_file)


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise SweepFileError(f"command uses the environment variable {match[1]}, which is not set.")
    return os.environ[match[1]]


def for_shell(words: Sequence[str]) -> str:
    """Quote a command for a POSIX shell, or on Windows for PowerShell, whose single quotes expand nothing."""
    if sys.platform != "win32":
        return shlex.join(words)
    quoted = ("'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'" for word in words)
    return " ".join(
        word if re.fullmatch(r"[\w=./\\:-]+", word) else safe for word, safe in zip(words, quoted, strict=True)
    )
