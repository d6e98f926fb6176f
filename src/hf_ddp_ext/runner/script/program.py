"""Running a script, notebook or module in this process, as `python SCRIPT` or `python -m MODULE` would."""

import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.runner.script import notebook
from hf_ddp_ext.runner.script.assignments import Rewrite, RewritingLoader

SETTINGS_FILES = (".json", ".yaml", ".yml", ".toml")


@dataclass(frozen=True)
class Script:
    """A file's path, or a module's name."""

    name: str
    is_module: bool = False

    @property
    def words(self) -> list[str]:
        return ["-m", self.name] if self.is_module else [self.name]

    @property
    def home(self) -> str:
        """The folder that Python puts first on the import path."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))

    @property
    def path(self) -> Path | None:
        """The file with its code, if that can be found without importing anything."""
        stems = [Path(self.name)]
        if self.is_module:
            package, *rest = self.name.split(".")
            spec = importlib.machinery.PathFinder.find_spec(package, [self.home]) or importlib.util.find_spec(package)
            places = spec.submodule_search_locations or [os.path.splitext(spec.origin or "")[0]] if spec else []
            stems = [Path(place, *rest) for place in places]
        files = [file for stem in stems for file in (stem, Path(f"{stem}.py"), stem / "__main__.py")]
        return next((Path(os.path.abspath(file)) for file in files if file.is_file()), None)

    @property
    def is_notebook(self) -> bool:
        """Whether it is a notebook's file, or a script that Jupyter has exported."""
        return not self.is_module and os.path.isfile(self.name) and notebook.is_notebook(Path(self.name))

    def check(self) -> None:
        """Raise SetupError if it cannot be run. None of it is imported, so of a module only the package is checked."""
        package = self.name.partition(".")[0]
        if not self.is_module and self.name.lower().endswith(SETTINGS_FILES):
            raise SetupError(
                f"{self.name!r} stands where the Python script should be. Name the script first, and then its "
                "arguments. A sweep file goes before the script: hf-ddp sweep SWEEP.yaml SCRIPT."
            )
        if not self.is_module and self.name.lower().endswith((".sh", ".bash", ".bat", ".ps1")):
            raise SetupError(
                f"{self.name!r} is a shell script, which we cannot see into. Name the Python script that it runs."
            )
        if self.is_module and self.name.endswith(".py") and os.path.isfile(self.name):
            raise SetupError(f"{self.name!r} is a file, and not a module's name. Name it without -m.")
        if not self.is_module and not os.path.exists(self.name):
            raise SetupError(f"There is no script at {self.name!r}.")
        if self.is_module and not (
            package and (importlib.util.find_spec(package) or importlib.machinery.PathFinder.find_spec(package, [""]))
        ):
            raise SetupError(f"There is no module called {self.name!r}. Name a file without -m.")
        if self.is_notebook:
            notebook.read(Path(self.name))

    def run(self, arguments: Sequence[str], rewrite: Rewrite = lambda tree, filename: None) -> None:
        """Run it as a new `__main__`, which stays in place afterwards for threads and exit handlers."""
        sys.argv[:] = [self.name, *arguments]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = self.home  # in place of this command's own folder
        if not self.is_module and pkgutil.get_importer(self.name):  # a folder or an archive with a __main__.py
            runpy.run_path(self.name, run_name="__main__")
            return
        # runpy would take __main__ away again, and for a file would make sys.argv[0] and __file__ the same.
        main = self._module() if self.is_module else self._file()
        vars(main).update(__name__="__main__", __builtins__=builtins)
        if self.is_notebook:
            _run_cells(main, notebook.read(Path(os.path.abspath(self.name))), rewrite)
            return
        if isinstance(main.__loader__, SourceFileLoader):
            code = RewritingLoader("__main__", main.__loader__.path, rewrite).get_code("__main__")
        else:
            code = main.__loader__.get_code(main.__spec__.name)  # type: ignore[union-attr]
        sys.modules["__main__"] = main
        exec(code, vars(main))

    def _file(self) -> ModuleType:
        main = ModuleType("__main__")
        path = os.path.abspath(self.name)
        vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        return main

    def _module(self) -> ModuleType:
        spec: ModuleSpec | None = _find(self.name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{self.name}.__main__")
        if spec is None:
            raise SystemExit(f"There is no module called {self.name!r} that can be run.")
        sys.argv[0] = spec.origin or self.name
        return importlib.util.module_from_spec(spec)


def _run_cells(main: ModuleType, cells: Sequence[notebook.Cell], rewrite: Rewrite) -> None:
    from hf_ddp_ext.runner.script.shell import Shell

    main.__spec__ = ModuleSpec("__main__", None)  # or a process that it spawns would run the file as Python
    sys.modules["__main__"] = main
    shell = Shell.start(main)
    for cell in cells:
        rewrite(cell.tree, cell.filename)
        shell.execute(cell.filename, cell.text, cell.tree)


def _find(name: str) -> ModuleSpec:
    """Import the module's packages one by one, and exit at the first name that does not exist."""
    package, _, last = name.rpartition(".")
    if package:
        _find(package)
    places = getattr(importlib.import_module(package), "__path__", []) if package else None
    if places != [] and last and (spec := importlib.util.find_spec(name)):
        return spec
    known = [f"{package}.{each.name}" for each in pkgutil.iter_modules(places or [])]
    raise SystemExit(f"There is no module called {name!r}.{nearest(name, known)}")
