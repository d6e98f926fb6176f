"""A first run of the script that ends as soon as it parses its flags, to learn and check them before any trial."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.scripts.run import hooks
from hf_ddp_ext.scripts.run.compat import flags_of
from hf_ddp_ext.scripts.run.script import SETTINGS_FILES, Script
from hf_ddp_ext.scripts.sweep import rerun
from hf_ddp_ext.scripts.sweep.command import Command, as_text
from hf_ddp_ext.scripts.sweep.document import Value
from hf_ddp_ext.scripts.sweep.file import SweepFile
from hf_ddp_ext.scripts.sweep.parameters import Choices

OUTPUT_FLAGS = ("--output_dir", "--output-dir")
_OWN_FLAGS = ("--nproc-per-node", "--count", "--ranks-per-trial", "--scheduler", "--storage", "--study-name")
_MOST_VALUES_CHECKED = 50

Parse = Callable[[Sequence[str]], tuple[argparse.Namespace, list[str]]]
Listener = Callable[[argparse.ArgumentParser, list[str], Parse], list[str] | None]


class _FarEnough(BaseException):
    """Ends the probe. No `except Exception` of the script's catches it."""


@dataclass
class Findings:
    """What the script's parsers say. A script that does not use argparse leaves it empty."""

    flags: dict[str, argparse.Action] = field(default_factory=dict)
    default_output_dir: str | None = None
    left_over: list[str] = field(default_factory=list)
    """Fixed arguments that the last parser does not know. The script may have another use for them."""


@contextmanager
def watching_parsers(listener: Listener) -> Iterator[None]:
    """Call `listener` before any parser reads the script's arguments, with those and the parser's own method.

    It may return other arguments for the parser to read.
    """
    stock = argparse.ArgumentParser.parse_known_args
    rests: list[list[str]] = []  # what a parser leaves for the next one, which may be nothing

    def parse_known_args(
        parser: argparse.ArgumentParser, args: Sequence[str] | None = None, namespace: None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = sys.argv[1:] if args is None else list(args)
        if sys.argv[1:] and not set(words) & set(sys.argv[1:]) and not any(args is rest for rest in rests):
            return stock(parser, None if args is None else words, namespace)  # libraries have parsers of their own
        others = listener(parser, words, lambda others: stock(parser, others))
        parsed, rest = stock(parser, words if others is None else others, namespace)
        rests.append(rest)
        return parsed, rest

    with Patcher() as patcher:
        patcher.set(argparse.ArgumentParser, "parse_known_args", parse_known_args)
        yield


def probe(script: Script, file: SweepFile, output_dir: list[str]) -> Findings:
    """Raise SetupError if the script lacks one of the file's flags, refuses a value, or fails before it gets there.

    The command learns from it how to write each flag.
    """
    command = file.command
    examiner = _Examiner(file, bool(output_dir))
    found = examiner.found
    problem = None

    def stop() -> None:
        raise _FarEnough

    try:
        with suppress(_FarEnough), watching_parsers(examiner.examine), Patcher() as patcher:
            hooks.before_arguments.append(stop)
            patcher.callback(hooks.before_arguments.remove, stop)
            patcher.set(argparse.ArgumentParser, "parse_args", examiner.noting_strictness())
            rerun.run(script, [*command.arguments, *output_dir, *command.flags(examiner.first)])
            problem = f"{script.name} ended without building TrainingArguments, so it has no Trainer to score."
    except rerun.ScriptError as error:
        problem = f"{error} {about_settings_file(script, command)}".strip()
    except Exception as error:
        if advice := about_settings_file(script, command):
            problem = f"{script.name} raised {error!r}. {advice}"
        elif not examiner.has_seen_all:  # after that, one trial's values may be to blame
            raise
    missing = [name for name in file.parameters if found.flags and f"--{name}" not in found.flags]
    if missing and "argument -" not in (problem or ""):  # a refused value ends the script before its later parsers
        problem = no_such_flag(script, f"--{missing[0]}", found.flags)
    if problem := examiner.problem or problem or _fixed_despite_a_value(file):
        raise SetupError(problem)
    return found


class _Examiner:
    """Tries the file's values on each parser that has their flags, until no later parser can matter."""

    def __init__(self, file: SweepFile, has_output_dir: bool) -> None:
        self._file = file
        self._command = file.command
        self._has_output_dir = has_output_dir
        self.found = Findings()
        self.problem: str | None = None
        self.has_seen_all = False
        self.first = {name: value for name, value in next(_samples(file)).items() if not isinstance(value, bool)}
        """The values with which the script is started. It is not yet known how to write a boolean."""
        self._guesses = {name: self._command.flags({name: value}) for name, value in self.first.items()}
        self._strict: list[argparse.ArgumentParser] = []
        """The parsers that refuse what they do not know, and so leave nothing for another."""

    def noting_strictness(self) -> Callable[..., argparse.Namespace]:
        stock: Callable[..., argparse.Namespace] = argparse.ArgumentParser.parse_args

        def parse_args(parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> argparse.Namespace:
            self._strict.append(parser)
            return stock(parser, *args, **kwargs)

        return parse_args

    def examine(self, parser: argparse.ArgumentParser, words: list[str], parse: Parse) -> list[str] | None:
        command = self._command
        found = self.found
        flags = flags_of(parser)
        if not command.dashes:
            return None
        found.flags |= flags
        command.actions = found.flags
        actions = {name: flags[f"--{name}"] for name in self._file.parameters if f"--{name}" in flags}
        for name in actions:
            words = _without(words, self._guesses.get(name, []))
        samples = [{name: values[name] for name in actions} for values in _samples(self._file)]
        for values in samples if actions else [{}]:
            namespace, found.left_over = parse([*words, *command.flags(values)])
            for name, action in actions.items():
                if not self._arrives(name, values, lambda each: parse([*words, *command.flags(each)])[0]):
                    taken = as_text(getattr(namespace, action.dest, None))
                    self.problem = _cannot_pass(f"--{name}", values[name], f"take {taken:.80} for it")
                    raise _FarEnough
        for flag in [flag for flag in OUTPUT_FLAGS if flag in flags]:
            found.default_output_dir = getattr(namespace, flags[flag].dest, None) or found.default_output_dir
        self.has_seen_all = all(f"--{name}" in found.flags for name in self._file.parameters)
        knows_the_rest = not found.left_over and (self._has_output_dir or found.default_output_dir)
        if self.has_seen_all and (parser in self._strict or knows_the_rest):
            raise _FarEnough
        return [*words, *command.flags(samples[0])]

    def _arrives(
        self, name: str, values: dict[str, Value], parse: Callable[[dict[str, Value]], argparse.Namespace]
    ) -> bool:
        """null and false may be written as nothing at all, and a default or a fixed flag then takes their place."""
        action = self.found.flags[f"--{name}"]

        def taken(value: Value) -> object:
            return getattr(parse(values | {name: value}), action.dest, None)

        if values[name] is None:
            return (value := taken(None)) is False or value in (None, "", [], {})
        if values[name] is False and (self._command.is_switch(f"--{name}") or action.type is bool):
            return taken(False) != taken(True)
        return True


def _without(words: list[str], part: list[str]) -> list[str]:
    starts = [start for start in range(len(words)) if words[start : start + len(part)] == part]
    return words[: starts[-1]] + words[starts[-1] + len(part) :] if starts else words


def _fixed_despite_a_value(file: SweepFile) -> str | None:
    """Without a parser to ask, a value that leaves a flag out is wrong if the fixed arguments pass that flag."""
    command = file.command
    fixed = {word.partition("=")[0] for word in command.arguments} - set(command.actions)
    for name, parameter in file.parameters.items():
        for value in parameter.values.values() if isinstance(parameter, Choices) else ():
            if command.dashes + name in fixed and not command.flags({name: value}):
                return _cannot_pass(command.dashes + name, value, "still get that flag")
    return None


def _cannot_pass(flag: str, value: Value, outcome: str) -> str:
    return (
        f"The value {'null' if value is None else 'false'} cannot be passed to {flag}: the script would {outcome}. "
        f"Take {flag} out of the fixed arguments if it is there, or else list another value in the sweep file."
    )


def about_settings_file(script: Script, command: Command) -> str:
    """Return the likely cause of a failure, if the only argument is a file such as `parse_json_file` reads."""
    if len(command.arguments) != 1 or command.arguments[0].startswith("-"):
        return ""
    if not command.arguments[0].lower().endswith(SETTINGS_FILES):
        return ""
    return (
        f"{script.name} may read {command.arguments[0]} only if it is the sole argument, and a sweep adds flags. Give "
        "that file's settings as flags, or as parameters with a `value` in the sweep file."
    )


def no_such_flag(script: Script, flag: str, flags: Mapping[str, object]) -> str:
    if flag.replace("_", "-") in _OWN_FLAGS:
        return f"{script.name} has no flag {flag}. The flags of `hf-ddp sweep` go before the sweep file."
    return f"{script.name} has no flag {flag}.{nearest(flag, flags)}"


def _samples(file: SweepFile) -> Iterator[dict[str, Value]]:
    """Yield sets of values that together hold each listed value, and both ends of each range."""
    columns: dict[str, list[Value]] = {
        name: list(each.values.values()) if isinstance(each, Choices) else [each.low, each.high]
        for name, each in file.parameters.items()
    }
    for row in range(min(max(map(len, columns.values()), default=1), _MOST_VALUES_CHECKED)):
        yield {name: column[row % len(column)] for name, column in columns.items()}
