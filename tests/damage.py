"""Damaging each file of a checkpoint in turn, for the tests of each layout."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.trainer import checkpoints
from hf_ddp_ext.trainer.checkpoint_files import LIST_FILE


@contextmanager
def damaging(path, how):
    data = path.read_bytes()
    path.unlink() if how == "missing" else path.write_bytes(data[: len(data) // 2 if how == "half" else 0])
    yield
    path.write_bytes(data)


def files_that_go_unnoticed(folder):
    """Collective: damage each file of the last checkpoint in turn, with its list of files and without."""
    group = jobs.current().group
    last = Path(checkpoints.choose(group, folder))
    unnoticed = set()
    for _ in range(2):
        paths = group.broadcast_object("the files", sorted(path for path in last.rglob("*") if path.is_file()))
        for path, how in [(path, how) for path in paths for how in ("missing", "half", "empty")]:
            with ExitStack() as stack:
                if group.rank == 0:
                    stack.enter_context(damaging(path, how))
                if checkpoints.choose(group, folder) == str(last):
                    unnoticed.add(path.name)
        if group.rank == 0:
            (last / LIST_FILE).unlink(missing_ok=True)
        assert checkpoints.choose(group, folder) == str(last)
    return unnoticed - {LIST_FILE, "training_args.bin", "README.md", "config.json", "zero_to_fp32.py"}
