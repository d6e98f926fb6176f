"""Values as words of a command line, and giving them to argparse."""

import json
import re
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Mapping
from typing import TypeAlias

from hf_ddp_ext.runner.script import compat

Value: TypeAlias = "bool | int | float | str | list[Value] | dict[str, Value] | None"


def as_text(value: Value) -> str:
    """Return a value as one word of a command line."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def from_text(text: str) -> Value:
    """Read the VALUE of `--set NAME=VALUE`. What is not JSON, a number or Python's True, False or None stays text."""
    if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    try:
        value: Value = json.loads(
            {"True": "true", "False": "false", "None": "null"}.get(text, text), parse_constant=str
        )
    except (ValueError, RecursionError):
        return text
    return value


def for_set(name: str, value: Value) -> str:
    """Return the NAME=VALUE that `from_text` reads as this value."""
    is_plain = isinstance(value, str) and from_text(value) == value
    return f"{name}={value if is_plain else json.dumps(value, ensure_ascii=False)}"


def find(parser: ArgumentParser, name: str) -> tuple[str, Action] | None:
    """Return the parser's flag for a name, as the parser spells it, and its action."""
    flags = compat.flags_of(parser)
    spellings = (f"--{name}", f"--{name.replace('_', '-')}", f"--{name.replace('-', '_')}", f"-{name}")
    return next(((flag, flags[flag]) for flag in spellings if flag in flags), None)


def parse(
    stock: Callable[..., tuple[Namespace, list[str]]],
    parser: ArgumentParser,
    words: list[str],
    values: Mapping[str, Value],
    into: Namespace | None = None,
) -> tuple[Namespace, list[str]]:
    """Parse the words, followed by each of the values that the parser has a flag for."""
    given = {found[0]: (found[1], values[name]) for name in values if (found := find(parser, name))}
    for action, _ in given.values():
        action.required = False
    if compat.takes_the_rest(parser):  # words at the end would not reach its own flags
        parsed, rest = stock(parser, words, into)
        for flag, (action, value) in given.items():
            for texts in _uses(action, value):
                compat.use_flag(parser, parsed, flag, texts)
    else:
        ours = [word for flag, (action, value) in given.items() for word in words_for(flag, action, value)]
        end = words.index("--") if "--" in words else len(words)
        parsed, rest = stock(parser, [*words[:end], *ours, *words[end:]], into)
    set_wordless(parsed, given)
    return parsed, rest


def words_for(flag: str, action: Action, value: Value) -> list[str]:
    """Return the words that give a flag a value. A single one is joined to it, so that it is not taken for a flag."""
    uses = [[f"{flag}={texts[0]}"] if len(texts) == 1 else [flag, *texts] for texts in _uses(action, value)]
    return [word for use in uses for word in use]


def _uses(action: Action, value: Value) -> list[list[str]]:
    """Return the words after the flag, for each time that it must be used."""
    if _has_no_word(action, value):
        return []
    if isinstance(value, list) and action.nargs not in (None, "?"):
        return [list(map(as_text, value))]
    if isinstance(value, list) and compat.appends(action):
        return [[as_text(part)] for part in value]
    return [[as_text(value)]]


def _has_no_word(action: Action, value: Value) -> bool:
    """Tell whether no word can express a value. `type=bool` takes False for true, and a switch may have no opposite."""
    return value is None or (isinstance(value, bool) and (action.nargs == 0 or action.type is bool))


def set_wordless(namespace: Namespace, given: Mapping[str, tuple[Action, Value]]) -> None:
    """Put the values that no word can express straight into the parser's result."""
    for flag, (action, value) in given.items():
        if not _has_no_word(action, value):
            continue
        if isinstance(action, BooleanOptionalAction) and value is not None:
            value = value != flag.startswith("--no-")
        elif action.nargs == 0 and value is not None:
            opposite = not action.const if isinstance(action.const, bool) else action.default
            value = action.const if value else opposite
        setattr(namespace, action.dest, value)
