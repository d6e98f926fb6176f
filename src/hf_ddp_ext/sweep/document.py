"""Reading YAML or JSON into plain values, and taking keys out of them with errors that name the place."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeAlias

import chardet
import yaml

from hf_ddp_ext.environments.placement import SetupError
from hf_ddp_ext.log import nearest

MOST_BYTES = 100_000
MOST_DEPTH = 20
MOST_VALUES = 50_000
"""With each use of a YAML anchor counted in full."""

Value: TypeAlias = "bool | int | float | str | list[Value] | dict[str, Value] | None"

_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17}|[1-9][0-9]{0,2}(_[0-9]{3}){1,5})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MARGINS = re.compile(r"^[ \t\xa0]*(?:[\w./-]*[:-][ \t\xa0]+)?|(?<![ \t\xa0])[ \t\xa0]+(?=\r?$)", re.MULTILINE)
_TOO_DEEP = f"It is nested more than {MOST_DEPTH} levels deep."


class SweepFileError(SetupError):
    """The sweep file cannot be used. The message names the place and the remedy."""


def load(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise SweepFileError(f"It is larger than {MOST_BYTES:,} bytes. Give a range in place of a long list.")
        if not data.strip():
            raise SweepFileError("It is empty. `hf-ddp sweep --help` shows an example.")
        text = data.decode(chardet.detect(data, include_encodings=_ENCODINGS)["encoding"] or "utf-8")
        # Editors indent with tabs and web pages with no-break spaces, and PyYAML takes neither.
        text = _MARGINS.sub(lambda margin: margin[0].replace("\xa0", " ").expandtabs(4), text)
        return _from_json(text) if path.suffix.lower() == ".json" else _from_yaml(text)
    except OSError as error:
        raise SweepFileError(f"It cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        place = error.start if isinstance(error, UnicodeDecodeError) else error.position
        raise SweepFileError(f"It is not Unicode text, near position {place}. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise SweepFileError(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        remedy = " The file has tabs: use spaces in their place." if b"\t" in data else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise SweepFileError(f"Line {line} is not valid YAML: {cause}.{remedy}") from None


def scalar(text: str) -> Value:
    """Read a word as YAML 1.2 does. PyYAML follows 1.1, where `1e-5` is text and `eval_strategy: no` is False."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def _from_json(text: str) -> Value:
    def depth(value: Value) -> int:
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return 0 if parts is None else 1 + max(map(depth, parts), default=0)

    try:
        document: Value = json.loads(text, object_pairs_hook=_without_repeats, parse_int=scalar)
        if depth(document) <= MOST_DEPTH:
            return document
    except RecursionError:
        pass
    raise SweepFileError(_TOO_DEEP)


def _without_repeats(pairs: list[tuple[str, Value]]) -> dict[str, Value]:
    mapping: dict[str, Value] = {}
    for key, value in pairs:
        if key in mapping:
            raise SweepFileError(f"The key {key!r} stands twice in one place. Keep one, or check the indentation.")
        mapping[key] = value
    return mapping


def _from_yaml(text: str) -> Value:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MOST_DEPTH:
            raise SweepFileError(_TOO_DEEP)
        if tag := getattr(event, "tag", None):
            raise SweepFileError(
                f"Line {getattr(event.start_mark, 'line', 0) + 1} has the YAML tag {tag!r}. Write a plain value."
            )
    budget = iter(range(MOST_VALUES))

    def plain(node: yaml.Node, depth: int) -> Value:
        if next(budget, None) is None:
            raise SweepFileError(f"Its anchors expand to more than {MOST_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            return str(node.value) if node.style else scalar(node.value)
        if depth > MOST_DEPTH:
            raise SweepFileError(_TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            return [plain(part, depth + 1) for part in node.value]
        if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
            raise SweepFileError(f"Line {node.start_mark.line + 1} has a key that is not a name.")
        mapping = _without_repeats([(key.value, plain(part, depth + 1)) for key, part in node.value])
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            mapping |= {key: part for key, part in Section(other, "<<").values.items() if key not in mapping}
        return mapping

    root = yaml.compose(text, yaml.BaseLoader)
    return None if root is None else plain(root, 1)


class Section:
    """A mapping in the file. `place` is its path from the top, such as `parameters.learning_rate`."""

    def __init__(self, value: Value, place: str, keys: Collection[str] | None = None) -> None:
        if not isinstance(value, dict):
            example = f", such as {next(iter(keys))}: ..." if keys else ""
            raise SweepFileError(f"{place or 'The file'} must hold keys and values{example}, not {value!r:.80}.")
        self.values, self.place = value, place
        for key in value:
            if keys is not None and key not in keys:
                raise SweepFileError(
                    f"The key {self.path(key)!r} is not supported.{nearest(key, keys)} "
                    f"The keys that can stand there are: {', '.join(keys)}."
                )

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def path(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def wrong(self, key: str, wanted: str, remedy: str = "") -> SweepFileError:
        found = f"not {self.values[key]!r:.80}" if key in self else "but it is missing"
        return SweepFileError(f"{self.path(key)} must be {wanted}, {found}.{remedy}")

    def text(self, key: str) -> str:
        if isinstance(value := self.values.get(key), list | dict) or value in (None, "") or "\0" in str(value):
            raise self.wrong(key, "text")
        return str(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.values[key] if key in self else default
        if not isinstance(value, str) or value not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}", nearest(str(value or "").lower(), choices))
        return value

    def number(self, key: str, default: float | None = None, above: float = -math.inf) -> float:
        value = self.values[key] if key in self else default
        value = scalar(value.strip()) if isinstance(value, str) else value
        if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
            raise self.wrong(key, "a number such as 3, 0.01 or 1e-5")
        if value <= above:
            raise self.wrong(key, f"above {above:g}")
        return value

    def whole(self, key: str, default: int | None = None, above: float = -math.inf) -> int:
        if (value := self.number(key, default, above)) != int(value):
            raise self.wrong(key, "a whole number")
        return int(value)

    def entries(self, key: str) -> list[Value]:
        if not isinstance(value := self.values.get(key), list) or not value:
            raise self.wrong(key, "a list with at least one entry, such as [1, 2]")
        return value
