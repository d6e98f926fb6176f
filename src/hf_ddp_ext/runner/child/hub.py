"""Only the winner is pushed to the Hub."""

import glob
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_ddp_ext.patching import apply_for_good, when_imported
from hf_ddp_ext.runner.script import hooks
from hf_ddp_ext.search.study import folders

_NOWHERE = "https://huggingface.co/not/pushed"


def block_pushes() -> None:
    """From now on, all ways to write to the Hub succeed without doing anything."""

    def patch_api(module: ModuleType) -> None:
        for owner in (module.HfApi, module):  # the module's functions are methods that are bound already
            apply_for_good(owner, "create_commit", _commit_nothing)
            apply_for_good(owner, "upload_file", _commit_nothing)
            apply_for_good(owner, "upload_folder", _commit_nothing)
            apply_for_good(owner, "create_repo", _create_no_repo)

    hooks.before_arguments.append(lambda args: setattr(args, "push_to_hub", False))
    when_imported("huggingface_hub.hf_api", patch_api)
    when_imported(
        "transformers.utils.hub", lambda module: apply_for_good(module.PushToHubMixin, "push_to_hub", _push_nothing)
    )
    hooks.after_trainer.append(_keep_trainer_from_pushing)


def _keep_trainer_from_pushing(trainer: Any) -> None:
    trainer.args.push_to_hub = False
    apply_for_good(type(trainer), "push_to_hub", _push_nothing)


def _push_nothing(original: object, *args: object, **kwargs: object) -> object:
    return _commit_nothing(original)


def _commit_nothing(original: object, *args: object, **kwargs: object) -> object:
    return sys.modules["huggingface_hub"].CommitInfo(
        commit_url=f"{_NOWHERE}/commit/0", commit_message="", commit_description="", oid="0"
    )


def _create_no_repo(original: object, *args: object, **kwargs: object) -> object:
    return sys.modules["huggingface_hub"].RepoUrl(_NOWHERE)


def leave_out_trials(root: str) -> None:
    """Keep the trials' folders out of any upload of a folder that holds them."""

    def patch_api(module: ModuleType) -> None:
        # transformers 4 has taken the function by name.
        for owner in (module.HfApi, module, sys.modules.get("transformers.trainer")):
            if hasattr(owner, "upload_folder"):
                apply_for_good(owner, "upload_folder", partial(_upload_without_trials, Path(root)))

    when_imported("huggingface_hub.hf_api", patch_api)


def _upload_without_trials(
    root: Path,
    original: Callable[..., object],
    *args: object,
    ignore_patterns: Sequence[str] | str | None = None,
    **kw: Any,
) -> object:
    patterns = [ignore_patterns] if isinstance(ignore_patterns, str) else list(ignore_patterns or [])
    folder = Path(kw["folder_path"]).expanduser().absolute()
    for trial in (marker.parent for marker in root.glob(f"*/{folders.MARKER}")):
        if trial.is_relative_to(folder):
            patterns.append(f"{glob.escape(trial.relative_to(folder).as_posix())}/*")
    return original(*args, ignore_patterns=patterns, **kw)
