"""What we have learnt about a trainer, and keep between its calls."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from transformers import Trainer

from hf_ddp_ext.trainer.checkpoint.resume_state import LoaderState
from hf_ddp_ext.trainer.evaluation.eval_tallies import BatchMean


@dataclass
class Notes:
    """One trainer's notes. A search starts them anew for each trial."""

    train_rows: int | None = None
    """The most rows that fit in this rank's memory at once, after it has run out."""
    eval_rows: int | None = None
    runs_collectives: bool | None = None
    """Whether a batch runs collectives of its own, as TRL's metrics do. It is None until a batch has run."""
    loss_is_by_row: bool | None = None
    """Whether the loss is a mean over rows although there is a label for each token. It is None until known."""
    steps_per_epoch: int | None = None
    """That of the training in progress, if it is counted in epochs."""
    sharded_over: int | None = None
    """The generation of the process group over which the model is sharded, if it is."""
    holds_search_result: bool = False
    searched_data: dict[str, object] = field(default_factory=dict)
    """The data sets that a search's own functions have given the trainer, by attribute."""
    eval_loaders: dict[str, LoaderState] = field(default_factory=dict)
    """What each evaluation set's loader carries into the next evaluation, if its workers persist."""
    eval_loaders_to_resume: set[str] = field(default_factory=set)
    """The sets whose states come from a checkpoint, and have not yet been given to workers."""
    evaluations: int = 0
    """How many evaluations have gone through Trainer's own loop."""
    batch_means: list[BatchMean] = field(default_factory=list)
    """The lists that a subclass filled in the last evaluation, if that ended in an uneven round."""
    stock_step: Callable[..., torch.Tensor] | None = None
    """What surrounds Trainer's own training_step while a batch runs."""


_notes: "weakref.WeakKeyDictionary[Trainer, Notes]" = weakref.WeakKeyDictionary()


def of(trainer: Trainer) -> Notes:
    return _notes.setdefault(trainer, Notes())


def forget(trainer: Trainer) -> None:
    _notes.pop(trainer, None)
