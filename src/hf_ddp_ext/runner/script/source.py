"""What can be read from a script's text without running it."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hf_ddp_ext.runner.script.program import Script

_MOST_MODULES = 200
_OTHER_PARSERS = ("click", "typer", "fire", "absl", "docopt", "tyro", "plac", "cyclopts", "getopt", "optparse")
_ARGPARSE = re.compile(r"argparse|ArgumentParser|TrlParser")


class Source:
    """A script, and the modules beside it that it imports."""

    def __init__(self, script: Script) -> None:
        self.trees: dict[Path, ast.Module] = {}
        self.main = script.path
        home = Path(script.home)
        waiting = [self.main] if self.main else []
        while waiting and len(self.trees) < _MOST_MODULES:
            path = waiting.pop()
            with suppress(OSError, SyntaxError, ValueError):  # running it will say so better
                if path not in self.trees:
                    self.trees[path] = tree = ast.parse(path.read_bytes())
                    waiting += _own_modules(tree, [home, path.parent])
        self._nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]

    def imports(self) -> dict[str, list[str]]:
        """Return each module that is imported, with the names that are taken from it."""
        found: dict[str, list[str]] = {}
        for node in self._nodes:
            if isinstance(node, ast.Import):
                found = {alias.name: [] for alias in node.names} | found
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.setdefault(node.module, []).extend(alias.name for alias in node.names)
        return found

    def constants(self) -> list[str]:
        tree = self.trees.get(self.main) if self.main else None
        return [name for name, _ in top_level_assignments(tree)] if tree else []

    def words(self) -> set[str]:
        """Return the names of its variables and attributes, and its short texts."""
        found = {getattr(node, field, None) for node in self._nodes for field in ("id", "attr", "value")}
        return {word for word in found if isinstance(word, str) and len(word) < 100}

    def calls(self, *names: str, with_arguments: bool = False) -> bool:
        """Tell whether it calls a method of one of these names."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in names]
        return any(not with_arguments or call.args or _has_keyword(call, "eval_dataset") for call in calls)

    def texts_given_to(self, *names: str) -> set[str]:
        """Return the texts in the arguments of these functions, and in the variables that those are made of."""
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        wanted = [call for call in calls if getattr(call.func, "attr", getattr(call.func, "id", "")) in names]
        parts = [part for call in wanted for each in (*call.args[:2], *call.keywords) for part in ast.walk(each)]
        assignments = [node for node in self._nodes if isinstance(node, ast.Assign)]
        for _ in range(2):
            used = {part.id for part in parts if isinstance(part, ast.Name)}
            values = [each.value for each in assignments if getattr(each.targets[0], "id", "") in used]
            # A call such as TrainingArguments("out") is no path, although it holds one.
            paths = [
                each for each in values if not isinstance(each, ast.Call) or "path" in ast.unparse(each.func).lower()
            ]
            parts += [part for value in paths for part in ast.walk(value)]
        return {part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)}

    @property
    def parses_flags_unseen(self) -> bool:
        """Whether it reads its command line, but not through argparse, whose flags we could look at."""
        imports = self.imports()
        packages = {module.partition(".")[0] for module in imports}
        has_argparse = any(_ARGPARSE.search(name) for module, names in imports.items() for name in (module, *names))
        has_argparse |= any(map(_ARGPARSE.search, self.words()))
        return not packages.isdisjoint(_OTHER_PARSERS) or ("argv" in self.words() and not has_argparse)

    def may_have_flag(self, name: str) -> bool:
        """Tell whether a text, a function's parameter or a class's field has this name."""
        known = {node.arg for node in self._nodes if isinstance(node, ast.arg)}
        known |= {getattr(node.target, "id", "") for node in self._nodes if isinstance(node, ast.AnnAssign)}
        texts = [node.value for node in self._nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        pattern = re.compile(rf"(?<!\w){re.sub('[-_]', '[-_]', name.replace('.', '[.]'))}(?!\w)")
        return name.replace("-", "_") in known or any(map(pattern.search, texts))


def _has_keyword(call: ast.Call, name: str) -> bool:
    return any(keyword.arg == name for keyword in call.keywords)


def _own_modules(tree: ast.Module, folders: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{name}" for name in names)]
        for folder in folders[1:] if getattr(node, "level", 0) else folders[:1]:
            stems = [folder.joinpath(*name.strip(".").split(".")) for name in names if name]
            yield from filter(
                Path.is_file, [path for stem in stems for path in (Path(f"{stem}.py"), stem / "__init__.py")]
            )


def top_level_assignments(tree: ast.Module) -> Iterator[tuple[str, ast.Assign | ast.AnnAssign]]:
    """Yield each `NAME = ...` at the top of a module, or directly under its `if __name__ == "__main__":`."""
    for statement in tree.body:
        is_main = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        for node in statement.body if isinstance(statement, ast.If) and is_main else [statement]:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                target, *others = node.targets if isinstance(node, ast.Assign) else [node.target]
                if isinstance(target, ast.Name) and not others:
                    yield target.id, node
