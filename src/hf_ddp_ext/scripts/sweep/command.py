"""The script's command line: the file's `command`, and a trial's values written as flags."""

import json
import os
import re
import shlex
import sys
from argparse import Action, BooleanOptionalAction
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.scripts.run.compat import appends
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.scripts.sweep.document import Section, Value

_ARGS = ("${args}", "${args_no_boolean_flags}", "${args_no_hyphens}")
_INTERPRETER = re.compile(r"\$\{(env|interpreter)\}|(.*[/\\])?(env|python[0-9.]*(\.exe)?)|-u")
_VARIABLE = re.compile(r"\$\{envvar:(\w+)\}")


@dataclass
class Command:
    """The script, its fixed arguments, and the way in which it takes a value."""

    script: Script | None = None
    arguments: list[str] = field(default_factory=list)
    dashes: str = "--"
    actions: dict[str, Action] = field(default_factory=dict)
    """What the script's parsers say of each flag. A script that does not use argparse leaves it empty."""
    all_booleans_are_switches: bool = False

    @classmethod
    def read(cls, top: Section) -> "Command":
        program = Script(top.text("program")) if "program" in top else None
        if "command" not in top:
            return cls(program)
        words = [_VARIABLE.sub(_variable, as_text(word)) for word in top.entries("command")]
        while words and _INTERPRETER.fullmatch(words[0]):
            del words[0]
        if is_module := words[:1] == ["-m"]:
            del words[0]
        first, *arguments = words or [""]
        is_launcher = any(
            word == "${program}" or (word.endswith(".py") and first != "${program}") for word in arguments
        )
        if is_launcher or not (is_module or first == "${program}" or first.endswith(".py")):
            raise SweepFileError(
                f"command must start a Python script or module, not {first!r}: trials run inside the ranks of the "
                "sweep. Write [python, train.py, '${args}'], and give launcher flags such as --nproc-per-node to "
                "`hf-ddp sweep` itself."
            )
        for word in arguments:
            if "${" in word and word not in _ARGS:
                raise SweepFileError(f"{word!r} in command is not supported.{nearest(word, _ARGS)}")
        styles = [word for word in arguments if word in _ARGS]
        if len(styles) != 1:
            raise SweepFileError("command must have ${args} once, since a trial's values reach the script as flags.")
        name = program and program.name if first == "${program}" else first
        return cls(
            Script(name, is_module) if name else None,
            [word for word in arguments if word not in _ARGS],
            dashes="" if styles == ["${args_no_hyphens}"] else "--",
            all_booleans_are_switches=styles == ["${args_no_boolean_flags}"],
        )

    def flags(self, values: Mapping[str, Value]) -> list[str]:
        """Each value is joined to its flag, so that no value can be taken for another flag. None is left out."""
        return [word for name, value in values.items() for word in self._words(self.dashes + name, value)]

    def _words(self, flag: str, value: Value) -> list[str]:
        action = self.actions.get(flag)
        if isinstance(value, bool) and self.is_switch(flag):
            return [flag] if value else self._opposites(flag)[:1]
        if isinstance(value, list) and self.dashes:
            if action is None or action.nargs not in (None, "?"):
                return [flag, *map(as_text, value)]
            if appends(action):
                return [f"{flag}={as_text(part)}" for part in value]
        return [] if value is None else [f"{flag}={as_text(value)}"]

    def is_switch(self, flag: str) -> bool:
        return self.all_booleans_are_switches or (flag in self.actions and self.actions[flag].nargs == 0)

    def _opposites(self, flag: str) -> list[str]:
        """Return the flags that undo a switch, such as --no-shuffle for --shuffle."""
        action = self.actions.get(flag)
        if isinstance(action, BooleanOptionalAction):
            return [
                other for other in action.option_strings if flag == f"--no-{other[2:]}" or other == f"--no-{flag[2:]}"
            ]
        if action is None or not isinstance(action.const, bool):
            return []
        undoing = (action.dest, 0, not action.const)
        return [other for other, each in self.actions.items() if (each.dest, each.nargs, each.const) == undoing]

    def take_flag(self, flag: str) -> str | None:
        """Remove a flag from the fixed arguments, and return its last value."""
        found = None
        kept = []
        words = iter(self.arguments)
        for word in words:
            name, equals, value = word.partition("=")
            if name == flag:
                found = value if equals else next(words, None)
            else:
                kept.append(word)
        self.arguments = kept
        return found


def as_text(value: Value) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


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
