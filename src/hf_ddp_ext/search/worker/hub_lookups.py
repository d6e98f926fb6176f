"""Asking the Hub once in a search, so that a model which is updated meanwhile stays the same for all trials."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from hf_ddp_ext.patching import apply_for_good, when_imported

Answers = dict[str, Any]
"""By a digest of the question, a commit's hash or the paths of cached files, if any. It can be stored as JSON."""

_answers: Answers | None = None


@contextmanager
def asking_once(answers: Answers | None = None) -> Iterator[None]:
    """Let `from_pretrained` get the same files each time. Local folders are left alone.

    New answers are added to `answers`. Another process that is given them loads the same commits.
    """
    global _answers
    _patch()
    outer = _answers
    _answers = {} if answers is None else answers
    try:
        yield
    finally:
        _answers = outer


@functools.cache
def _patch() -> None:
    when_imported("transformers.utils.hub", _patch_module)


def _patch_module(hub: ModuleType) -> None:
    """From transformers 5.18 on, a load first asks for the commit. A mirror is still asked for each missing file."""
    apply_for_good(hub, "cached_files", _same_files)
    if hasattr(hub, "resolve_revision"):
        from huggingface_hub import HfApi

        apply_for_good(HfApi, "resolve_revision", _same_commit)


def _same_commit(original: Callable[..., Any], api: object, repo_id: str, **options: Any) -> object:
    from huggingface_hub import ResolvedRevision

    revision = options.get("revision")
    if _answers is None or isinstance(revision, ResolvedRevision):
        return original(api, repo_id, **options)
    kind = options.get("repo_type") or "model"
    question = _digest(kind, repo_id, revision or "main")
    if question not in _answers:
        _answers[question] = original(api, repo_id, **options).resolved
    return ResolvedRevision(_answers[question], revision, repo_id, kind)


def _same_files(original: Callable[..., object], path_or_repo_id: str, *args: object, **options: object) -> object:
    if _answers is None or os.path.isdir(path_or_repo_id) or options.get("force_download"):
        return original(path_or_repo_id, *args, **options)
    question = _digest(path_or_repo_id, args, options)
    if question not in _answers or not all(map(os.path.exists, _answers[question] or ())):
        _answers[question] = original(path_or_repo_id, *args, **options)
    return _answers[question]


def _digest(*question: object) -> str:
    """A question may hold the user's token, which must not be stored."""
    return hashlib.sha256(repr(question).encode()).hexdigest()
