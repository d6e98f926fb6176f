"""The keys of a YAML, JSON or TOML text, and that text with other values in it."""

import json
import math
import re
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple

import tomlkit
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script.flags import Value


class Key(NamedTuple):
    """What a file has at one dotted path."""

    value: object
    line: int


class YamlText:
    """YAML, or JSON. Only the characters of a changed value are replaced, so any reader finds the rest as it was.

    It is read as YAML 1.2, where `1e-5` is a number. An alias is no key: it follows the key that has its anchor.
    """

    def __init__(self, text: str, is_json: bool) -> None:
        self._text = text
        self._is_json = is_json
        reader = YAML(typ="safe", pure=True)
        self._nodes = dict(_written_nodes(reader.compose(text), ""))
        self.keys: dict[str, Key] = {}
        for path, (key, node) in self._nodes.items():
            with suppress(YAMLError, ValueError):  # a tag that only the script's reader knows
                self.keys[path] = Key(reader.constructor.construct_object(node, deep=True), key.start_mark.line + 1)

    def edited(self, values: Mapping[str, Value]) -> str:
        text = self._text
        for path in sorted(values, key=lambda path: -self._nodes[path][0].end_mark.index):
            key, node = self._nodes[path]
            start = text.index(":", key.end_mark.index) + 1
            is_empty = isinstance(node, ScalarNode) and node.value == "" and not node.style
            end = start if is_empty else len(text[: node.end_mark.index].rstrip())
            anchor = f"&{node.anchor} " if node.anchor and not is_empty else ""
            text = f"{text[:start]} {anchor}{self._spelt(values[path])}{text[end:]}"
        return text

    def _spelt(self, value: Value) -> str:
        """Spell a value so that JSON and both versions of YAML read it alike. PyYAML takes `1e-05` for text."""
        if isinstance(value, list):
            return f"[{', '.join(map(self._spelt, value))}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self._spelt(key)}: {self._spelt(part)}" for key, part in value.items()) + "}"
        if isinstance(value, float) and math.isfinite(value):
            return re.sub(r"^(-?\d+)e", r"\1.0e", json.dumps(value))
        if isinstance(value, float) and not self._is_json:
            return str(value).replace("inf", ".inf").replace("nan", ".nan")
        return json.dumps(value, ensure_ascii=self._is_json)


def _written_nodes(mapping: Node | None, prefix: str) -> Iterator[tuple[str, tuple[Node, Node]]]:
    """Yield each dotted path with the nodes of its key and its value. A list is one value."""
    if not isinstance(mapping, MappingNode):
        return
    for key, node in mapping.value:
        is_alias = node.start_mark.index < key.end_mark.index
        if is_alias or not isinstance(key, ScalarNode) or key.value == "<<":
            continue
        if isinstance(node, MappingNode) and node.value:
            yield from _written_nodes(node, f"{prefix}{key.value}.")
        else:
            yield f"{prefix}{key.value}", (key, node)


class TomlText:
    """TOML, which tomlkit writes again with its comments and layout."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.keys: dict[str, Key] = {}
        document = tomlkit.parse(text)
        for path, (table, name) in dict(_entries(document, "")).items():
            # tomlkit keeps no line numbers, so a mark is put in each value's place for a moment.
            item, table[name] = table[name], "\0"
            line = document.as_string().partition('"\\u0000"')[0].count("\n") + 1
            table[name] = item
            self.keys[path] = Key(item if isinstance(item, bool) else item.unwrap(), line)

    def edited(self, values: Mapping[str, Value]) -> str:
        document = tomlkit.parse(self._text)
        entries = dict(_entries(document, ""))
        for path, value in values.items():
            if value is None:
                raise SetupError(f"{path} is a key of a TOML file, and TOML has no null. Give it another value.")
            table, name = entries[path]
            table[name] = value
        return document.as_string()


def _entries(table: MutableMapping[str, Any], prefix: str) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Yield each dotted path with its table, and its name there. A list of tables is left out."""
    for name, item in table.items():
        if isinstance(item, MutableMapping):
            yield from _entries(item, f"{prefix}{name}.")
        elif not isinstance(item, tomlkit.items.AoT):
            yield f"{prefix}{name}", (table, name)
