"""What a trainer must leave behind when its trial ends: no open run in a logger, and no memory."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils.memory import clear_device_cache
from transformers import PrinterCallback, ProgressCallback, Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.log import logger
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search.coordinator.screens import in_notebook
from hf_ddp_ext.trainer import strategies


@contextmanager
def without_progress_bars(trainer: Trainer) -> Iterator[None]:
    """Take a trainer's own bars away for a while, and in a notebook all that it shows. The search speaks for it."""
    kinds: tuple[type, ...] = (ProgressCallback,)
    if in_notebook():
        from transformers.utils.notebook import NotebookProgressCallback

        kinds += (NotebookProgressCallback, PrinterCallback)
    callbacks = trainer.callback_handler.callbacks
    bars = [(index, callback) for index, callback in enumerate(callbacks) if isinstance(callback, kinds)]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, kinds)]
    try:
        yield
    finally:
        for index, callback in bars:
            callbacks.insert(index, callback)


def close_loggers(trainer: Trainer) -> None:
    """Call on_train_end after a trial that was pruned or failed, so that each logger finishes its run."""
    handler = trainer.callback_handler
    with without_progress_bars(trainer), Patcher() as patcher:
        for callback in list(handler.callbacks):
            patcher.set(handler, "callbacks", [callback])
            try:
                type(handler).call_event(handler, "on_train_end", trainer.args, trainer.state, trainer.control)
            except Exception as error:
                logger.warning(f"{type(callback).__name__}.on_train_end failed after a trial had ended: {error!r}")


def free_model(trainer: Trainer, group: Group) -> None:
    """Drop a trainer's model, and collect garbage only if a cycle keeps some of it alive."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    parameter = None if trainer.model is None else next(trainer.model.parameters(), None)
    watched = [weakref.ref(each) for each in (trainer.model, optimizer, parameter) if each is not None]
    del optimizer, parameter
    strategies.choose(trainer, group).release_model()
    if any(reference() is not None for reference in watched):
        gc.collect()
    clear_device_cache()
