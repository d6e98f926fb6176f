"""Which paths are the user's own, and which belong to libraries, the system or the study."""

import os
import re
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from hf_ddp_ext.runner.task import ChildTask
from hf_ddp_ext.runner.undo import undo_list
from hf_ddp_ext.search.study import directory

_SYSTEM = ("/dev", "/proc", "/sys", "/run/shm")
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HUGGINGFACE_HUB_CACHE", "TORCH_HOME"),
    *("TRANSFORMERS_CACHE", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"),
)
# The Hub's layout in a `cache_dir` of any name, installed packages, and MLflow's store, which all runs share.
_SHARED_FOLDER = re.compile(
    r".*cache.*|(models|datasets)--.*|\.locks|(site|dist)-packages|nltk_data|mlruns|mlartifacts|torchinductor_.*",
    re.IGNORECASE,
)
_SHARED_FILE = re.compile(r"cache-\w+\.arrow|mlflow\.db.*")
_NO_INPUT = re.compile(r"(^|[\\/])(\.(?!hydra)|wandb[\\/])|tfevents|\.(log|lock|tmp)$", re.IGNORECASE)


class Scope:
    """Sorts absolute paths, for one run."""

    def __init__(self, task: ChildTask) -> None:
        script = task.script
        self._project = Path(os.path.realpath(os.getcwd()))
        self._homes = [self._project, *([] if script.is_module else [Path(script.home)])]
        self._study_dir = Path(os.path.realpath(task.study_dir))
        self._study_files = {os.path.realpath(task.storage), str(self._study_dir / directory.MARKER)}
        self._own_folder = Path(os.path.realpath(task.folder))
        self._began = task.began
        self._temporary = Path(os.path.realpath(os.environ.get("TMPDIR") or tempfile.gettempdir()))
        self._output_dirs: set[Path] = set()

    def add_output_dir(self, folder: str) -> None:
        self._output_dirs.add(Path(os.path.realpath(os.path.expanduser(folder))))

    def is_in_output_dir(self, path: str) -> bool:
        """Tell whether a path lies in an output folder, other than one that holds the whole project."""
        folders = [folder for folder in self._output_dirs if not self._project.is_relative_to(folder)]
        return any(map(Path(path).is_relative_to, folders))

    def is_ours(self, path: str) -> bool:
        """Tell whether it is the study, or a place where the user's files wait."""
        return path in self._study_files or any(part.startswith(undo_list.NAME) for part in Path(path).parts)

    def is_in_own_folder(self, path: str) -> bool:
        return Path(path).is_relative_to(self._own_folder)

    def is_in_a_trial(self, path: str) -> bool:
        folders = Path(path).parents
        return any(folder.parent == self._study_dir and folder.name.startswith("run-") for folder in folders)

    def is_kept(self, name: str) -> bool:
        """Tell whether a change to this path must be undone."""
        path = Path(name)
        if self.is_in_own_folder(name) or _is_special(path) or _SHARED_FILE.fullmatch(path.name):
            return False
        if self.is_in_output_dir(name) or any(folder.is_relative_to(path) for folder in self._output_dirs):
            return True
        own_part = [part for part in path.parents if not self._project.is_relative_to(part)]
        if any(_SHARED_FOLDER.fullmatch(folder.name) for folder in own_part) or self._is_a_librarys(path):
            return False
        if path.is_relative_to(self._project):
            return True
        if path.is_relative_to(self._temporary):
            return self._is_older_than_command(path)
        return not any(map(path.is_relative_to, _SYSTEM))

    def _is_a_librarys(self, path: Path) -> bool:
        caches = [Path(os.path.realpath(os.environ[name])) for name in _CACHE_VARIABLES if os.environ.get(name)]
        home = Path(os.path.realpath(os.path.expanduser("~")))
        caches += [folder for folder in path.parents if folder.parent == home and folder.name.startswith(".")]
        return any(path.is_relative_to(cache) and not self._project.is_relative_to(cache) for cache in caches)

    def _is_older_than_command(self, path: Path) -> bool:
        """Tell whether a file was there before we came, as a model that the user keeps in the temporary folder is."""
        with suppress(OSError):
            return path.lstat().st_mtime < self._began
        return False

    def is_input(self, name: str) -> bool:
        """Tell whether an edit to this file, if the script reads it, changes the study."""
        path = Path(name)
        inside = [str(path.relative_to(home)) for home in self._homes if path.is_relative_to(home)]
        is_installed = path.is_relative_to(Path(sys.prefix, "lib")) or path.is_relative_to(Path(__file__).parents[2])
        if not inside or is_installed or "site-packages" in path.parts or path.is_relative_to(self._study_dir):
            return False
        return not _NO_INPUT.search(min(inside, key=len))


def _is_special(path: Path) -> bool:
    """Tell whether it is a device, a pipe or a socket."""
    with suppress(OSError):
        return stat.S_IFMT(path.lstat().st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
    return False
