"""When loader workers end. Left to the garbage collector, they outlive their trial, and then take seconds each."""

from hf_ddp_ext.search.worker import active_trial
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.data.reading import Reader


def end(reader: Reader, is_read_again: bool = False) -> None:
    """End a reader's workers after a training or an evaluation, however that ended.

    As in stock, persistent workers stay if they may be needed: those of a reader that `is_read_again`, and those in
    the user's own loader object. Inside a trial, they end with it.
    """
    reader.close()
    holder = reader.worker_holder
    if holder is None:
        return
    if reader.is_persistent and not is_read_again:
        loaders.stop_persistent_workers(holder)
    elif active := active_trial.current():
        active.cleanup.callback(loaders.stop_persistent_workers, holder)
