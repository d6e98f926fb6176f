"""Damaging each file of a checkpoint in turn, for the tests of each layout."""

import itertools
from contextlib import contextmanager, nullcontext
from pathlib import Path

from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.trainer.checkpoint import checkpoints
from hf_ddp_ext.trainer.checkpoint.checkpoint_files import LIST_FILE


@contextmanager
def damaging(path, how):
    data = path.read_bytes()
    if how == "missing":
        path.unlink()
    else:
        path.write_bytes(data[: len(data) // 2 if how == "half" else 0])
    yield
    path.write_bytes(data)


def files_that_go_unnoticed(folder, ways=("missing", "half", "empty")):
    """Collective: damage each file of the last checkpoint in turn. Return those with which it is still chosen."""
    group = jobs.current().group
    last = Path(checkpoints.choose(group, folder))
    unnoticed = set()
    paths = group.broadcast_object("the files", sorted(path for path in last.rglob("*") if path.is_file()))
    for path, how in itertools.product(paths, ways):
        with damaging(path, how) if group.rank == 0 else nullcontext():
            if checkpoints.choose(group, folder) == str(last):
                unnoticed.add(path.name)
    assert checkpoints.choose(group, folder) == str(last)
    return unnoticed - {LIST_FILE, "training_args.bin", "README.md", "zero_to_fp32.py"}
