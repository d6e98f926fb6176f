"""Checkpoints that are whole or absent, and weights that reach ranks with no shared disk."""

import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_ddp_ext.bridge import contract
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep.bookmark import Bookmark
from hf_ddp_ext.log import name_ranks
from hf_ddp_ext.sync.group import Group

_STATE_FILE = "trainer_state.json"
_STAGING = ".partial-checkpoint"


def step_of(checkpoint: str | Path) -> int | None:
    """None unless the checkpoint is whole. Trainer writes this file last."""
    try:
        return int(json.loads(Path(checkpoint, _STATE_FILE).read_text(encoding="utf-8"))["global_step"])
    except (OSError, ValueError, KeyError):
        return None


def stamp(checkpoint: Path) -> str:
    """Tells a checkpoint from a later one of the same name."""
    with suppress(OSError):
        return f"{checkpoint.name}@{(checkpoint / _STATE_FILE).stat().st_mtime_ns}"
    return checkpoint.name


def latest(group: Group, folders: Sequence[str], usable: Callable[[Path], bool] = bool) -> tuple[str | None, list[int]]:
    """Collective: the last whole checkpoint that all ranks have, and else the ranks that have any."""
    paths = [path for folder in folders if Path(folder).is_dir() for path in Path(folder).iterdir()]
    named = [path for path in paths if re.fullmatch(r"checkpoint-\d+", path.name) and usable(path)]
    whole = {step: str(path) for path in named if (step := step_of(path)) is not None}
    steps = group.exchange("the choice of a checkpoint", sorted(whole))
    common = set(whole).intersection(*steps)
    return whole[max(common)] if common else None, [rank for rank, found in enumerate(steps) if found]


def choose(group: Group, output_dir: str) -> str:
    checkpoint, holders = latest(group, [output_dir])
    if checkpoint:
        return checkpoint
    if holders:
        raise ValueError(
            f"No checkpoint in {output_dir} is visible to all ranks; only {name_ranks(holders)} can see any. Copy it "
            "to every host, and use a shared disk or save_on_each_node=True."
        )
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")


def save(trainer: Any, group: Group, write: Callable[[], None], trial: Any, bookmark: Bookmark | None) -> None:
    """Collective: let Trainer `write` into a hidden folder, which gets its real name once all ranks are done."""
    state, args = trainer.state, trainer.args
    final = Path(inside.run_dir(trainer, trial), f"checkpoint-{state.global_step}")
    staging = final.with_name(_STAGING)
    if args.should_save:
        shutil.rmtree(staging, ignore_errors=True)  # left by a job that was killed
    group.meet("the start of a checkpoint")  # so that the line above removes nothing new
    if bookmark:
        bookmark.save(staging, group.rank)
    writers = contract.CHECKPOINT_WRITERS[:1] if args.save_only_model else contract.CHECKPOINT_WRITERS

    def redirect(name: str) -> Callable[..., None]:
        def writer(original: Callable[..., None], output_dir: str | None = None, *rest: Any, **options: Any) -> None:
            ours = output_dir is not None and Path(output_dir) == final
            original(str(staging) if ours else output_dir, *rest, **options)
            # After the model Trainer has a barrier that we could not interrupt; after the last file comes the rename.
            if ours and name in (writers[0], writers[-1]):
                group.meet("the writing of a checkpoint")

        return writer

    def commit(original: Callable[[str], None], path: str) -> None:
        note_best()
        if Path(path).parent != final or not staging.is_dir():
            original(path)
            return
        with suppress(FileNotFoundError):  # with save_on_each_node on a shared disk, another host may be first
            original(str(staging / _STATE_FILE))
            _rename(staging, final)

    def note_best() -> None:
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = os.path.join(inside.run_dir(trainer, trial), final.name)

    with Hooks() as hooks:
        for name in writers:
            hooks.around(trainer, name, redirect(name))
        hooks.around(state, "save_to_json", commit)
        write()
    note_best()
    group.meet("the end of a checkpoint")
    _move_files(staging, final)  # what ranks wrote on hosts that keep no checkpoint


def _rename(staging: Path, final: Path) -> None:
    replaced = final.with_name(f"{_STAGING}-replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if final.exists():
        final.rename(replaced)
    staging.rename(final)
    if replaced.exists():
        for extra in replaced.iterdir():  # such as what a subclass put there first
            if not (final / extra.name).exists() and not extra.name.startswith("hf_ddp_ext_bookmark"):
                extra.rename(final / extra.name)
        shutil.rmtree(replaced, ignore_errors=True)


def _move_files(source: Path, target: Path) -> None:
    with suppress(OSError):  # ranks of one host all do this
        for path in list(source.iterdir()):
            target.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                path.replace(target / path.name)
        source.rmdir()


def share_weights(group: Group, model: Any, source: int) -> None:
    group.broadcast("the best model's weights", [*model.parameters(), *model.buffers()], source)
