"""What can be read from a script's text without running it, and the places in that text."""

import ast
import inspect
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hf_ddp_ext import masking
from hf_ddp_ext.runner.script import notebook
from hf_ddp_ext.runner.script.program import Script

_MOST_MODULES = 200
_OTHER_PARSERS = ("click", "typer", "fire", "absl", "docopt", "tyro", "plac", "cyclopts", "getopt", "optparse")
_ARGPARSE = re.compile(r"argparse|ArgumentParser|TrlParser")


class Source:
    """A script, and the modules beside it that it imports."""

    def __init__(self, script: Script) -> None:
        self.trees: dict[Path, ast.Module] = {}
        self.parts: dict[str, ast.Module] = {}
        """The tree of each file or cell, by the name that it has in a traceback."""
        self.main = script.path
        self._script = script
        self._folder = os.path.join(os.getcwd(), "")
        self._installs: list[str] = []
        self._lines_in_calls: dict[tuple[str, int], dict[object, int]] = {}
        waiting = [self.main] if self.main else []
        while waiting and len(self.trees) < _MOST_MODULES:
            path = waiting.pop()
            with suppress(OSError, SyntaxError, ValueError):  # running it will say so better
                if path not in self.trees:
                    self.trees[path] = tree = self._parse(path)
                    waiting += _own_modules(tree, Path(script.home), path.parent)
        self._nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]

    def _parse(self, path: Path) -> ast.Module:
        if path != self.main or not self._script.is_notebook:
            self.parts[str(path)] = ast.parse(path.read_bytes())
            return self.parts[str(path)]
        cells = notebook.read(path)
        self.parts |= {cell.filename: cell.tree for cell in cells}
        self._installs = [command for cell in cells for command in cell.installs]
        return ast.Module([node for cell in cells for node in cell.tree.body], [])

    def notes(self) -> list[str]:
        """Return what a command should say once, since the script will not run quite as it is written."""
        commands = "".join(f"\n  {masking.mask(command)}" for command in dict.fromkeys(self._installs))
        return [f"These lines of {self._script.name} install packages, and are skipped:{commands}"] if commands else []

    def place(self, filename: str, line: int) -> str:
        """Return a place as the user would look for it: `train.py:12`, or `train.ipynb, cell 3, line 2`."""
        name = filename.removeprefix(self._folder)
        return f"{name}, line {line}" if re.search(r", cell \d+$", name) else f"{name}:{line}"

    def places_of_flags(self) -> dict[str, str]:
        """Return where `add_argument` is given each flag, or a class declares the field that becomes one."""
        found: dict[str, str] = {}
        for filename, tree in self.parts.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
                    texts = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
                    found |= dict.fromkeys(texts, self.place(filename, node.lineno))
                elif isinstance(node, ast.ClassDef):
                    fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
                    found = {f"--{ast.unparse(it.target)}": self.place(filename, it.lineno) for it in fields} | found
        return found

    def places_in_call(self, fields: Iterable[str]) -> dict[str, str]:
        """Return where the call that the script is making now names each field, or else the place of that call."""
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename not in self.parts:
            frame = frame.f_back
        if frame is None:
            return {}
        filename, line = at = frame.f_code.co_filename, frame.f_lineno
        if at not in self._lines_in_calls:  # a script may build an object for each of its rows
            self._lines_in_calls[at] = _lines_in_call(self.parts[filename], line)
        return {field: self.place(filename, self._lines_in_calls[at].get(field, line)) for field in fields}

    def imports(self) -> dict[str, list[str]]:
        """Return each module that is imported, with the names that are taken from it."""
        found: dict[str, list[str]] = {}
        for node in self._nodes:
            if isinstance(node, ast.Import):
                found = {alias.name: [] for alias in node.names} | found
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.setdefault(node.module, []).extend(alias.name for alias in node.names)
        return found

    def words(self) -> set[str]:
        """Return the names of its variables and attributes, and its short texts."""
        found = {getattr(node, field, None) for node in self._nodes for field in ("id", "attr", "value")}
        return {word for word in found if isinstance(word, str) and len(word) < 100}

    @property
    def parses_flags_unseen(self) -> bool:
        """Whether it reads its command line, but not through argparse, whose flags we could look at."""
        imported = [name for module, names in self.imports().items() for name in (module, *names)]
        has_argparse = any(map(_ARGPARSE.search, [*imported, *self.words()]))
        return self._has_other_parser() or (self._searches_argv() and not has_argparse)

    def _has_other_parser(self) -> bool:
        return any(module.partition(".")[0] in _OTHER_PARSERS for module in self.imports())

    def _searches_argv(self) -> bool:
        """Tell whether it does more with `sys.argv` than to count the words, and take some by their position."""
        uses = {node for node in self._nodes if "argv" in (getattr(node, "id", ""), getattr(node, "attr", ""))}
        for node in self._nodes:
            match node:
                case ast.Subscript(use, ast.Constant() | ast.UnaryOp()) | ast.Call(ast.Name("len"), [use]):
                    uses.discard(use)
        return bool(uses)

    def may_have_flag(self, name: str) -> bool:
        """Tell whether a text, a function's parameter or a class's field has this name."""
        known = {node.arg for node in self._nodes if isinstance(node, ast.arg)}
        known |= {getattr(node.target, "id", "") for node in self._nodes if isinstance(node, ast.AnnAssign)}
        constants = {node for node in self._nodes if isinstance(node, ast.Constant)}
        if self._has_other_parser():  # its flags are declared, so `config["lr"]` is none
            constants -= {node.slice for node in self._nodes if isinstance(node, ast.Subscript)}
        texts = [node.value for node in constants if isinstance(node.value, str)]
        pattern = re.compile(rf"(?<!\w){re.sub('[-_]', '[-_]', name.replace('.', '[.]'))}(?!\w)")
        return name.replace("-", "_") in known or any(map(pattern.search, texts))


def _lines_in_call(tree: ast.Module, line: int) -> dict[object, int]:
    """Return the line of each keyword of the calls that begin in a line, also of those in a dict that they unpack."""
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.lineno == line]
    unpacked = {ast.unparse(keyword.value) for call in calls for keyword in call.keywords if keyword.arg is None}
    dicts = [node.value for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in unpacked]
    return {name: at for each in [*dicts, *reversed(calls)] for name, at in _named_lines(each).items()}


def _named_lines(node: ast.expr) -> dict[object, int]:
    """Return the line of each keyword of a call, or of each key of a dict."""
    if isinstance(node, ast.Dict):
        return {key.value: key.lineno for key in node.keys if isinstance(key, ast.Constant)}
    return {keyword.arg: keyword.lineno for keyword in getattr(node, "keywords", ())}


def _own_modules(tree: ast.Module, home: Path, beside: Path) -> Iterator[Path]:
    """Yield the files under `home` that a module imports, or for a relative import, those `beside` the module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            stems = [home.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = [home, beside, *beside.parents][min(node.level, len(beside.parents))]
            module = folder.joinpath(*(node.module or "").split("."))
            stems = [module, *(module / alias.name for alias in node.names)]
        else:
            continue
        yield from filter(Path.is_file, [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")])
