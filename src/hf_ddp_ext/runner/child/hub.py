"""Keeping every run but the final one from writing to the Hub."""

import sys
from types import ModuleType
from typing import Any

from hf_ddp_ext.patches import HUB_WRITES
from hf_ddp_ext.patching import apply_for_good, when_imported

_NOWHERE = "https://huggingface.co/not/pushed"


def block_pushes() -> None:
    """Make the ways to write to the Hub succeed without doing anything."""
    when_imported("huggingface_hub.hf_api", _patch_api)
    when_imported("transformers.utils.hub", lambda module: _patch_pushes(module.PushToHubMixin))
    when_imported("datasets", lambda module: _patch_pushes(module.Dataset, module.DatasetDict))


def _patch_api(module: ModuleType) -> None:
    for owner in (module.HfApi, module):  # the module's functions are methods that are bound already
        apply_for_good(owner, "create_repo", _create_no_repo)
        for name in [name for name in HUB_WRITES if hasattr(owner, name)]:
            apply_for_good(owner, name, _commit_nothing)


def _patch_pushes(*classes: type) -> None:
    for cls in classes:
        apply_for_good(cls, "push_to_hub", _commit_nothing)


def keep_from_pushing(trainer: Any) -> None:
    trainer.args.push_to_hub = False
    _patch_pushes(type(trainer))


def _commit_nothing(original: object, *args: object, **kwargs: object) -> object:
    return sys.modules["huggingface_hub"].CommitInfo(
        commit_url=f"{_NOWHERE}/commit/0", commit_message="", commit_description="", oid="0"
    )


def _create_no_repo(original: object, *args: object, **kwargs: object) -> object:
    return sys.modules["huggingface_hub"].RepoUrl(_NOWHERE)
