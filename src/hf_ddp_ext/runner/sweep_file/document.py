"""Reading YAML or JSON into plain values, and taking keys out of them with errors that name the place."""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import chardet
from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node
from ruamel.yaml.reader import ReaderError

from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.log import nearest, say_once
from hf_ddp_ext.runner.script.flags import Value

MOST_BYTES = 100_000
MOST_DEPTH = 20
MOST_VALUES = 50_000
"""With each use of a YAML anchor counted in full."""

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_MARGINS = re.compile(r"^[ \t\xa0]*(?:[\w./-]*[:-][ \t\xa0]+)?|(?<![ \t\xa0])[ \t\xa0]+(?=\r?$)", re.MULTILINE)
_TOO_DEEP = f"It is nested more than {MOST_DEPTH} levels deep."


def load(path: Path) -> Value:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise SweepFileError(f"It is larger than {MOST_BYTES:,} bytes. Give a range in place of a long list.")
        if not data.strip():
            raise SweepFileError("It is empty. `hf-ddp sweep --help` shows an example.")
        text = data.decode(str(chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]))
        # Editors indent with tabs and web pages with no-break spaces, and YAML takes neither.
        return parse(_MARGINS.sub(lambda margin: margin[0].replace("\xa0", " ").expandtabs(4), text))
    except OSError as error:
        raise SweepFileError(f"It cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, LookupError, ReaderError):
        raise SweepFileError("It is not Unicode text. Save it as UTF-8.") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        remedy = " The file has tabs: use spaces in their place." if b"\t" in data else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise SweepFileError(f"Line {line} is not valid YAML: {cause:.200}.{remedy}") from None


def parse(text: str) -> Value:
    """Read YAML 1.2, which includes JSON. In YAML 1.1, `1e-5` would be text and `eval_strategy: no` would be False."""
    reader = YAML(typ="safe", pure=True)
    reader.max_depth = MOST_DEPTH
    try:
        _check_size(reader.compose(text), 1, iter(range(MOST_VALUES)))
        plain: Value = json.loads(json.dumps(reader.load(text), default=str))  # a date, and any key, becomes text
    except MaxDepthExceededError:
        raise SweepFileError(_TOO_DEEP) from None
    except SweepFileError:
        raise
    except (TypeError, ValueError) as error:
        raise SweepFileError(f"It has a key or a value that cannot be read ({error}). Put it in quotes.") from None
    return plain


def _check_size(node: Node | None, depth: int, budget: Iterator[int]) -> None:
    """Count the values as they will be once the anchors are expanded."""
    if next(budget, None) is None:
        raise SweepFileError(f"Its anchors expand to more than {MOST_VALUES:,} values.")
    if isinstance(node, CollectionNode):
        if depth > MOST_DEPTH:
            raise SweepFileError(_TOO_DEEP)
        for part in node.value:
            _check_size(part[1] if isinstance(node, MappingNode) else part, depth + 1, budget)


class Section:
    """A mapping in the file. `place` is its path from the top, such as `parameters.learning_rate`."""

    def __init__(self, value: Value, place: str, keys: Collection[str] | None = None) -> None:
        if not isinstance(value, dict):
            example = f", such as {next(iter(keys))}: ..." if keys else ""
            raise SweepFileError(f"{place or 'The file'} must hold keys and values{example}, not {value!r:.80}.")
        self.values: dict[str, Value] = {}
        self.place = place
        for key, part in value.items():
            name = key if keys is None else key.lower()
            if name in self.values:
                raise SweepFileError(f"The key {self.path(name)!r} stands twice. Keep one.")
            if keys is None or name in keys:
                self.values[name] = part
                continue
            # W&B only warns of a key that it does not know, but a misspelt one would change the sweep.
            absent = [each for each in keys if each not in map(str.lower, value)]
            if close := difflib.get_close_matches(name, absent, 1, 0.75):
                raise SweepFileError(f"The key {self.path(key)!r} is not supported. Did you mean {close[0]!r}?")
            say_once(f"The sweep file's key {self.path(key)!r} is not used. These are: {', '.join(keys)}.")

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
        if not isinstance(value, str) or value.lower() not in choices:
            raise self.wrong(key, f"one of {', '.join(choices)}", nearest(str(value or "").lower(), choices))
        return value.lower()

    def number(self, key: str, default: float | None = None, above: float = -math.inf) -> float:
        value = self.values[key] if key in self else default
        if isinstance(value, str):  # people quote numbers, since YAML 1.1 would not read them anyway
            with suppress(ValueError):
                value = int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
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
