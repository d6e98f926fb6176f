"""Reading and running a notebook, or a script that Jupyter has exported from one.

IPython turns each cell into Python, and supplies the magics. The cells then run as a script's lines do, and not through
`run_cell`, which would catch their exceptions. nbformat and IPython are optional, so they are imported where needed.
"""

import ast
import importlib.util
import re
import warnings
from pathlib import Path
from typing import NamedTuple

from hf_ddp_ext.errors import SetupError

_INSTALL = re.compile(
    r"(^|[;&|])\s*(sudo\s+|\w+=\S*\s+|\S+\s+-m\s+|uv\s+)*(\S*/)?(pip[\d.]*|uv|conda|(micro)?mamba|apt|apt-get)\s+"
    r"(-\S+\s+)*(install|uninstall|add|remove|update|upgrade|sync)\b"
)
_SHELLS = ("bash", "sh", "shell", "system")
_OPEN_WINDOWS = ("matplotlib", "tensorboard", "gui")


class Cell(NamedTuple):
    """One cell of code. An exported script is a single one."""

    filename: str
    """The name that tracebacks show, such as `/home/train.ipynb, cell 3`. Cells of text are counted too."""
    text: str
    tree: ast.Module
    installs: list[str]
    """The commands that have been taken out of the tree."""


def is_notebook(path: Path) -> bool:
    """Tell whether a file needs IPython to run."""
    if path.suffix != ".py":
        return _is_json(path)
    text = path.read_bytes()
    lacks_display = re.search(rb"(?<![\w.])display\(", text) and not re.search(rb"(def|import) .*\bdisplay\b", text)
    # A script that only asks whether it runs in a notebook has no such line at its top level.
    return b"\nget_ipython()." in b"\n" + text or (
        b"# In[" in text and bool(lacks_display or b"get_ipython()." in text)
    )


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def code_of(path: str | Path) -> str:
    """Return the cells' code as one Python text, which no output, text cell or comment changes."""
    return ast.unparse(ast.Module([node for cell in read(Path(path)) for node in cell.tree.body], []))


def read(path: Path) -> list[Cell]:
    """Return the cells of code. Raise SetupError if they cannot be read."""
    if not all(map(importlib.util.find_spec, ("IPython", "nbformat"))):
        raise SetupError(f"{path.name} needs IPython and nbformat. Run: pip install 'hf_ddp_ext[notebooks]'")
    texts = _cell_texts(path) if _is_json(path) else {str(path): importlib.util.decode_source(path.read_bytes())}
    cells = []
    for filename, text in texts.items():
        magics = _Magics(filename, is_exported=not _is_json(path))
        try:
            tree = magics.parse(text, 0) if _is_json(path) else magics.visit(ast.parse(text, filename))
        except SyntaxError as error:
            raise SetupError(f"{filename}, line {error.lineno} is not valid Python: {error.msg}.") from None
        cells.append(Cell(filename, text, ast.fix_missing_locations(tree), magics.installs))
    return cells


def _cell_texts(path: Path) -> dict[str, str]:
    import nbformat

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as that a cell has no id
            cells = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4).cells
        if unknown := {cell.cell_type for cell in cells} - {"code", "markdown", "raw"}:
            raise ValueError(f"it has a cell of the type {unknown.pop()!r}")
        return {f"{path}, cell {n}": cell.source for n, cell in enumerate(cells, 1) if cell.cell_type == "code"}
    except (ValueError, AttributeError, TypeError, AssertionError, nbformat.ValidationError) as error:
        raise SetupError(
            f"{path.name} cannot be read as a notebook ({error!s:.200}). Open it in Jupyter, and save it again."
        ) from None


class _Magics(ast.NodeTransformer):
    """Takes out the magics that install packages or open windows, and unwraps those that only surround code."""

    def __init__(self, filename: str, is_exported: bool) -> None:
        self._filename = filename
        self._is_exported = is_exported
        self.installs: list[str] = []

    def parse(self, text: str, lines_before: int) -> ast.Module:
        from hf_ddp_ext.runner.script.shell import Translator

        if _INSTALL.match(text) and "\n" not in text.strip():  # a cell of one line needs no % before its magic
            text = f"%{text.strip()}"
        blank_lines = text[: len(text) - len(text.lstrip())].count("\n")  # IPython drops them
        code = "\n" * (lines_before + blank_lines) + Translator().transform_cell(text)
        tree: ast.Module = self.visit(ast.parse(code, self._filename))
        return tree

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """Put the code of `%%time` or `%%capture` in its place, where values can reach it."""
        match _call_of_ipython(node.value):
            case ["run_line_magic", "time", code]:
                header, lines_before = "with get_ipython().timing(): pass", node.lineno - 1
            case ["run_cell_magic", "time", _, code]:
                header, lines_before = "with get_ipython().timing(): pass", node.lineno
            case ["run_cell_magic", "capture", options, code]:
                header, lines_before = f"with get_ipython().capturing({options!r}): pass", node.lineno
            case _:
                return self.generic_visit(node)
        block = ast.parse(header).body[0]
        assert isinstance(block, ast.With)
        _move(block, node)
        block.body = self.parse(code, lines_before).body or block.body
        if self._is_exported:  # there, all of the code stands in one line
            _move(block, node)
        return block

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match _call_of_ipython(node):
            case ["run_line_magic", name, _] if name in _OPEN_WINDOWS:
                return ast.copy_location(ast.Constant(None), node)
            case ["system" | "getoutput" | "run_line_magic", *words] if self._skips(" ".join(words)):
                return ast.copy_location(ast.Constant(None), node)
            case ["run_cell_magic", name, _, code] if name in _SHELLS:
                lines = code.replace("\\\n", "").split("\n")
                node.args[2] = ast.Constant("\n".join(":" if self._skips(line) else line for line in lines))
        return self.generic_visit(node)

    def _skips(self, command: str) -> bool:
        """Tell whether a command installs packages, and note it if so."""
        if is_install := bool(_INSTALL.search(command)):
            self.installs.append(" ".join(command.split()))
        return is_install


def _call_of_ipython(node: ast.expr) -> list[str]:
    """Return the method and the texts of `get_ipython().method("text", ...)`, and nothing for any other code."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
            texts = [each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            return [method, *texts] if len(texts) == len(arguments) else []
    return []


def _move(tree: ast.AST, place: ast.AST) -> None:
    for node in ast.walk(tree):
        ast.copy_location(node, place)
