"""A first run of the script that ends as soon as it parses its flags, to learn and check them before any trial."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hf_ddp_ext.environments.placement import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.runner import hooks
from hf_ddp_ext.runner.compat import flags_of
from hf_ddp_ext.runner.script import Script
from hf_ddp_ext.sweep import rerun
from hf_ddp_ext.sweep.document import Value
from hf_ddp_ext.sweep.file import SweepFile
from hf_ddp_ext.sweep.parameters import Choices

OUTPUT_FLAGS = ("--output_dir", "--output-dir")
_OWN_FLAGS = ("--nproc-per-node", "--count", "--ranks-per-trial", "--scheduler", "--storage", "--study-name")
_MOST_VALUES_CHECKED = 50

Parse = Callable[[Sequence[str]], tuple[argparse.Namespace, list[str]]]


class _FarEnough(BaseException):
    """Ends the probe. No `except Exception` of the script's catches it."""


@dataclass
class Findings:
    """What the script's parser says. A script that does not use argparse leaves it empty."""

    flags: dict[str, argparse.Action] = field(default_factory=dict)
    default_output_dir: str | None = None
    left_over: list[str] = field(default_factory=list)
    """Fixed flags that the parser does not know. The script may have another use for them."""


@contextmanager
def watching_parsers(listener: Callable[[argparse.ArgumentParser, list[str], Parse], None]) -> Iterator[None]:
    """Call `listener` before any parser reads the script's arguments, with those and the parser's own method."""
    stock = argparse.ArgumentParser.parse_known_args

    def parse_known_args(
        parser: argparse.ArgumentParser, args: Sequence[str] | None = None, namespace: None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        words = sys.argv[1:] if args is None else list(args)
        if not sys.argv[1:] or set(words) & set(sys.argv[1:]):  # libraries have parsers of their own
            listener(parser, words, lambda others: stock(parser, others))
        return stock(parser, None if args is None else words, namespace)

    with Patcher() as patcher:
        patcher.set(argparse.ArgumentParser, "parse_known_args", parse_known_args)
        yield


def probe(script: Script, file: SweepFile, output_dir: list[str]) -> Findings:
    """Raise SetupError if the script lacks one of the file's flags, refuses a value, or fails before it gets there.

    The flags that take no value are added to the command's switches.
    """
    command, found = file.command, Findings()
    wanted = [f"--{name}" for name in file.parameters] if command.dashes else []

    def examine(parser: argparse.ArgumentParser, words: list[str], parse: Parse) -> None:
        flags = flags_of(parser)
        found.flags |= flags if command.dashes else {}
        if wanted and all(flag in flags for flag in wanted):
            command.switches = {flag[2:] for flag in wanted if flags[flag].nargs == 0}
            for values in _samples(file):
                namespace, found.left_over = parse([*words, *command.flags(values)])
            found.default_output_dir = getattr(namespace, "output_dir", None)
            raise _FarEnough

    def stop() -> None:
        raise _FarEnough

    # It is not yet known how to write a boolean.
    first = {name: value for name, value in next(_samples(file)).items() if not isinstance(value, bool)}
    problem = None
    hooks.before_arguments.append(stop)
    try:
        with suppress(_FarEnough), watching_parsers(examine):
            rerun.run(script, [*command.arguments, *output_dir, *command.flags(first)])
            problem = f"{script.name} ended without building TrainingArguments, so it has no Trainer to score."
    except rerun.ScriptError as error:
        problem = str(error)
    finally:
        hooks.before_arguments.remove(stop)
    for flag in wanted if found.flags else ():
        if flag not in found.flags:
            problem = no_such_flag(script, flag, found.flags)
            break
    if problem:
        raise SetupError(problem)
    return found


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
