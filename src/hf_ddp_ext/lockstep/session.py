"""What we remember about a trainer between its calls."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_ddp_ext.bridge import trainer as inside


@dataclass
class Session:
    train_rows: int | None = None
    """The most rows that fit in this rank's memory at once, when it has run out."""
    eval_rows: int | None = None
    talks: bool | None = None
    """Whether a training batch runs collectives of its own, as TRL's metrics do. None until one has been seen."""
    fold: int = 1
    """How many ranks of the whole job each rank stands in for, in a parallel trial."""
    evaluations: int = 0
    """How many have gone through our loop."""
    step: Callable[..., Any] | None = None
    """Stands in for Trainer.training_step during a batch."""


_sessions: "weakref.WeakKeyDictionary[Any, Session]" = weakref.WeakKeyDictionary()


def of(trainer: Any) -> Session:
    return _sessions.setdefault(trainer, Session())


def reset(trainer: Any, fold: int = 1) -> None:
    _sessions[trainer] = Session(fold=fold)


def may_talk(trainer: Any) -> bool:
    """Whether a rank that skips a batch might leave the others waiting in a collective that is not ours."""
    custom = any(inside.overrides(trainer, name) for name in ("training_step", "compute_loss", "prediction_step"))
    synchronised = any(isinstance(module, nn.SyncBatchNorm) for module in trainer.model.modules())
    return custom or synchronised or trainer.compute_loss_func is not None
