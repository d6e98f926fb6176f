"""The callback that turns everything on."""

import functools
import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from hf_ddp_ext.bridge import contract, ray_train
from hf_ddp_ext.bridge.hooks import wrap_entry_points
from hf_ddp_ext.cluster import detect
from hf_ddp_ext.cluster.placement import SetupError
from hf_ddp_ext.lockstep import entry
from hf_ddp_ext.search import run as search

if TYPE_CHECKING:
    import optuna


class DDPCallback(TrainerCallback):
    """Keeps a Trainer's ranks in step through training, evaluation and hyperparameter search.

    Pass it in `callbacks=` or to `add_callback`, on every rank. A trainer without it is stock.
    """

    study: "optuna.Study | None" = None
    """The last search's study: the real one on rank 0, and a copy in memory on the others."""

    def __init__(self) -> None:
        _install()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _refuse_unrelated_copies(args)
        entry.job_for(args)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        entry.job_for(args).progress()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and state.is_world_process_zero and ray_train.in_worker():
            ray_train.report_logs(logs, state.global_step)


def _callback_of(trainer: Any) -> DDPCallback | None:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return next((callback for callback in callbacks if isinstance(callback, DDPCallback)), None)


def _refuse_unrelated_copies(args: Any) -> None:
    launched = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    if launched is None:
        place = detect.detect(os.environ)
        launched = place.size if place else 1
    if launched > 1 and args.world_size == 1:
        raise SetupError(
            f"This job has {launched} ranks, but {type(args).__name__} sees one, so each would train a copy of its "
            "own. Use hf_ddp_ext.DDPTrainingArguments, or DDPArgumentsMixin for another class of arguments."
        )


def _train(trainer: Any, stock: entry.Method, *args: Any, **kwargs: Any) -> Any:
    _refuse_unrelated_copies(trainer.args)
    if ray_train.in_worker():
        return ray_train.train(trainer, functools.partial(entry.train, trainer, stock), *args, **kwargs)
    return entry.train(trainer, stock, *args, **kwargs)


def _search(trainer: Any, stock: entry.Method, *args: Any, **kwargs: Any) -> Any:
    _refuse_unrelated_copies(trainer.args)
    callback = _callback_of(trainer)
    run = functools.partial(search.search, trainer, stock, lambda study: setattr(callback, "study", study))
    if ray_train.in_worker():
        return ray_train.search(run, *args, **kwargs)
    return run(*args, **kwargs)


@functools.cache
def _install() -> None:
    """A callback is not given its trainer and cannot catch an exception, so Trainer's entry points are wrapped."""
    contract.check()
    wrappers: dict[str, entry.Method] = {
        "train": _train,
        "training_step": entry.training_step,
        "evaluate": entry.evaluate,
        "predict": entry.predict,
        "evaluation_loop": entry.evaluation_loop,
        "hyperparameter_search": _search,
    }
    wrap_entry_points(Trainer, wrappers, lambda trainer: _callback_of(trainer) is not None)
