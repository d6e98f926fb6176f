"""Scripts that load their model again from the output folder that they name, as in `pipeline(model="out")`.

A trial's trainer saves in a folder of its own, so such a script would find nothing there.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from transformers import Trainer

from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.runner.script.source import Source

_LOADERS = ("from_pretrained", "pipeline", "load", "load_file", "load_adapter", "SentenceTransformer")


def after_trial_training(trainer: Trainer, source: Source, named: str, cleanup: ExitStack) -> None:
    """Collective: let `named`, the script's own output folder, hold what the script will look for there."""
    if any(os.path.abspath(text) == os.path.abspath(named) for text in source.texts_given_to(*_LOADERS) if text):
        cleanup.enter_context(Patcher()).apply(trainer, "save_model", partial(_save_in, named))
    for checkpoint in _wanted_checkpoints(trainer.args.output_dir, source):
        link = Path(named, checkpoint.name)
        with suppress(OSError):  # the user has one of that name, or Windows allows no links
            link.symlink_to(checkpoint, target_is_directory=True)
            cleanup.callback(link.unlink)
    jobs.current().group.barrier("the end of the training")


def after_final_training(trainer: Trainer, source: Source, winners: Path) -> None:
    """Collective: the final run has not trained, so it takes the winner's checkpoints."""
    for checkpoint in _wanted_checkpoints(winners, source):
        shutil.copytree(checkpoint, Path(trainer.args.output_dir, checkpoint.name), dirs_exist_ok=True)
    jobs.current().group.barrier("the end of the training")


def _wanted_checkpoints(folder: str | Path, source: Source) -> list[Path]:
    is_wanted = jobs.current().rank == 0 and any("checkpoint-" in text for text in source.texts_given_to(*_LOADERS))
    return list(Path(folder).absolute().glob("checkpoint-*")) if is_wanted else []


def _save_in(named: str, original: Callable[..., None], output_dir: str | None = None, **options: object) -> None:
    original(output_dir or (None if options.get("_internal_call") else named), **options)
