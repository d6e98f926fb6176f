"""Under the scheduler: asking the Hub for each file once in a search, where `from_pretrained` asks at every call."""

import os
from collections.abc import Callable

from transformers.utils import hub

from hf_ddp_ext.patching import Patcher

Paths = list[str] | None


def remember_lookups(patcher: Patcher) -> None:
    """Until `patcher` closes. Local folders and forced downloads are left alone."""
    answers: dict[str, Paths] = {}

    def look_up(original: Callable[..., Paths], path_or_repo_id: str, *args: object, **kwargs: object) -> Paths:
        if os.path.isdir(path_or_repo_id) or kwargs.get("force_download"):
            return original(path_or_repo_id, *args, **kwargs)
        question = repr((path_or_repo_id, args, kwargs))
        if question not in answers or not all(map(os.path.exists, answers[question] or ())):
            answers[question] = original(path_or_repo_id, *args, **kwargs)
        return answers[question]

    if hasattr(hub, "cached_files"):
        patcher.wrap(hub, "cached_files", look_up)
