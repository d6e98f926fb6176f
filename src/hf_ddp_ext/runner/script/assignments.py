"""Rewriting the assignments in a script and its own modules, so that they ask `Routes` for their values.

`LR = 0.1` becomes `LR = routes.constant("LR", 0.1, "train.py:3")`. An assignment that works from the name's earlier
value, such as `LR = LR * 2` or `self.lr = lr`, stays as it is, since the value has arrived there already.
"""

import ast
import os
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

ROUTES = "__hf_ddp_routes__"
"""The name among the builtins by which rewritten code finds its `Routes`."""
Rewrite = Callable[[ast.Module, str], None]
"""It changes the tree of the file, or cell, with this name."""


class Rewriter(ast.NodeTransformer):
    """Rewrites the assignments to `names`, and those of a literal, which show what else could be set."""

    def __init__(self, names: Collection[str], lists_classes: bool, place: Callable[[str, int], str]) -> None:
        self._names = names
        self._classes = {name.rpartition(".")[0] for name in names}
        self._fields = {name.rpartition(".")[2] for name in names}
        self._constants = set(names)
        self._lists_classes = lists_classes
        self._place = place
        self._filename = ""
        self._scopes: list[ast.AST] = []

    def rewrite(self, tree: ast.Module, filename: str) -> None:
        self._filename = filename
        ast.fix_missing_locations(self.visit(tree))

    def _visit_scope(self, node: ast.AST) -> ast.AST:
        self._scopes.append(node)
        self.generic_visit(node)
        return self._scopes.pop()

    visit_FunctionDef = visit_AsyncFunctionDef = _visit_scope

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if self._lists_classes or node.name in self._classes:
            node.decorator_list.insert(0, ast.copy_location(_method("own_class"), node))
        return self._visit_scope(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        for target in _single_targets([node.target]):
            if isinstance(target, ast.Name) and target.id in self._names and not self._scopes:
                node.body.insert(0, ast.Expr(self._call("loop_variable", node, ast.Constant(target.id))))
        return node

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> list[ast.stmt]:
        """Route an assignment's value. A statement with several targets is followed by one more for each."""
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return [node]
        singles = _single_targets(targets)
        if singles == targets[:1]:
            node.value = self._routed(targets[0], node.value, node.value) or node.value
            return [node]
        statements: list[ast.stmt] = [node]
        for target in singles:
            if call := self._routed(target, node.value, _reading(target)):
                statements.append(ast.copy_location(ast.Assign([target], call), node))
        return statements

    visit_AnnAssign = visit_Assign

    def _routed(self, target: ast.expr, written: ast.expr, value: ast.expr) -> ast.expr | None:
        """Return the call that passes `value` through the target's route, if it has one."""
        word = getattr(target, "id", None) or getattr(target, "attr", "")
        is_literal = not any(isinstance(node, ast.Name) for node in ast.walk(written))
        if _works_from(written, target, word):
            return None
        match target, self._scopes:
            case ast.Name(), [*_, ast.ClassDef(name=owner)]:
                if f"{owner}.{word}" in self._names or (self._lists_classes and is_literal):
                    return self._call("class_attribute", target, ast.Constant(f"{owner}.{word}"), value)
            case ast.Name(), scopes if not scopes or _is_global(word, scopes[-1]):
                if is_literal and not scopes:
                    self._constants.add(word)
                if word in (self._names if scopes else self._constants):
                    return self._call("constant", target, ast.Constant(word), value)
            case ast.Attribute(ast.Name() as holder), scopes if _sets_up(scopes):
                if word in self._fields or self._lists_classes:
                    return self._call("attribute", target, _reading(holder), ast.Constant(word), value)
        return None

    def _call(self, method: str, at: ast.expr | ast.stmt, *arguments: ast.expr) -> ast.Call:
        place = ast.Constant(self._place(self._filename, at.lineno))
        return ast.copy_location(ast.Call(_method(method), [*arguments, place], []), at)


def _method(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(ROUTES, ast.Load()), name, ast.Load())


def _reading(target: ast.expr) -> ast.expr:
    if isinstance(target, ast.Attribute):
        return ast.Attribute(target.value, target.attr, ast.Load())
    return ast.Name(ast.unparse(target), ast.Load())


def _single_targets(targets: Iterable[ast.expr]) -> list[ast.expr]:
    """Return the targets, with those of `a, b = ...` taken apart."""
    parts = [_single_targets(each.elts) if isinstance(each, ast.Tuple | ast.List) else [each] for each in targets]
    return [target for part in parts for target in part]


def _works_from(value: ast.expr, target: ast.expr, word: str) -> bool:
    """Tell whether a value reads its own target, or for an attribute, any variable or attribute of that name."""
    fields = ("id", "attr") if isinstance(target, ast.Attribute) else ("id",)
    return any(getattr(node, field, None) == word for node in ast.walk(value) for field in fields)


def _is_global(name: str, function: ast.AST) -> bool:
    return any(isinstance(node, ast.Global) and name in node.names for node in ast.walk(function))


def _sets_up(scopes: Sequence[ast.AST]) -> bool:
    """Tell whether code is outside all methods but constructors. The others may change a value during training."""
    is_in_class = any(isinstance(scope, ast.ClassDef) for scope in scopes)
    return not is_in_class or getattr(scopes[-1], "name", "") in ("__init__", "__post_init__")


class OwnModules:
    """An import finder that has the modules in these files rewritten. No cached copy of them is read or written."""

    def __init__(self, files: Collection[Path], rewrite: Rewrite) -> None:
        self._files = set(map(os.path.realpath, files))
        self._names = {file.parent.name if file.stem == "__init__" else file.stem for file in files}
        self._rewrite = rewrite

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.rpartition(".")[2] in self._names else None
        if not (spec and spec.origin and os.path.realpath(spec.origin) in self._files):
            return None
        spec.loader = RewritingLoader(name, spec.origin, self._rewrite)
        return spec


class RewritingLoader(SourceFileLoader):
    """Compiles a file from its text each time, as Python does with a script."""

    def __init__(self, name: str, path: str, rewrite: Rewrite) -> None:
        super().__init__(name, path)
        self._rewrite = rewrite

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        self._rewrite(tree, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
