"""Digests of a project's files, which an edit changes and a comment does not."""

import ast
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from hf_ddp_ext.runner.script import notebook

_MOST_PARSED_BYTES = 200_000
_BLOCK_BYTES = 1 << 20
_MOST_BLOCKS = 256


def changed(recorded: Mapping[str, str]) -> list[str]:
    """Return the files that differ from their digests. If one is gone, the script will say whether it needs it."""
    return [path for path, known in recorded.items() if digest(path) not in (None, known)]


def digest(path: str) -> str | None:
    with suppress(OSError):
        status = os.stat(path)
        return _digest(os.path.abspath(path), status.st_size, status.st_mtime_ns)
    return None


@functools.lru_cache(4096)
def _digest(path: str, size: int, modified: int) -> str:
    """Return a file's digest. Of a very large file, only blocks at even distances are read."""
    result = hashlib.sha256()
    is_parsed = size <= _MOST_PARSED_BYTES or path.lower().endswith(".ipynb")  # its outputs may be large
    if is_parsed and (meaning := _meaning(Path(path))) is not None:
        return hashlib.sha256(meaning.encode(errors="backslashreplace")).hexdigest()[:16]
    result.update(str(size).encode())
    with open(path, "rb") as file:
        for start in range(0, size, max(_BLOCK_BYTES, size // _MOST_BLOCKS)):
            file.seek(start)
            result.update(file.read(_BLOCK_BYTES))
    return result.hexdigest()[:16]


def _meaning(path: Path) -> str | None:
    """Return what is left of code or a config without its comments and its layout."""
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, YAMLError):
        if path.suffix == ".py":
            return _without_docstrings(ast.parse(path.read_bytes()))
        if path.suffix.lower() == ".ipynb":
            return notebook.code_of(path)
        if path.suffix == ".json":
            return json.dumps(json.loads(path.read_bytes()))
        if path.suffix in (".yaml", ".yml"):
            return json.dumps(YAML(typ="safe", pure=True).load(path), default=str)
        if path.suffix in (".toml", ".ini", ".cfg"):
            lines = map(str.strip, path.read_text(encoding="utf-8").splitlines())
            return "\n".join(line for line in lines if line and not line.startswith(("#", ";")))
    return None


def _without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                each for each in body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
            ]
    return ast.unparse(tree)
