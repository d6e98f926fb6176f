"""What we know about one trainer, and keep between its calls."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn
from transformers import Trainer

if TYPE_CHECKING:
    from hf_ddp_ext.trainer.checkpoint.resume_state import LoaderState
    from hf_ddp_ext.trainer.data.reading import Reader
    from hf_ddp_ext.trainer.evaluation.eval_tallies import BatchMean

_ATTRIBUTE = "_hf_ddp_ext_session"

Resume = str | Path | bool | None


class Epochs(Protocol):
    """What a trial may ask about the training data."""

    @property
    def steps_per_epoch(self) -> int | None: ...
    @property
    def epoch_is_over(self) -> bool: ...
    def can_deal_again(self) -> bool: ...


class StepHooks(Protocol):
    """Follows each step of a training that a search may pause. Its methods are collective, except `see`."""

    may_cut_batches: bool

    @property
    def is_due(self) -> bool: ...
    def begin(self, trainer: Trainer, batches: Epochs, trial: object, ignore_keys: list[str] | None) -> None: ...
    def see(self, loss: torch.Tensor, has_labels: bool) -> None: ...
    def before_acting(self) -> None: ...
    def after_acting(self, has_checkpoint: bool, epoch_has_ended: bool) -> None: ...


class TrialHooks(Protocol):
    """What a trainer needs of the trial that it runs in. `trials.trial_callback.TrialCallback` describes each."""

    @property
    def cleanup(self) -> ExitStack: ...
    @property
    def root(self) -> str: ...
    @property
    def stands_in_for(self) -> int: ...
    def in_call(self) -> AbstractContextManager[None]: ...
    def in_training(self, resume: Resume) -> AbstractContextManager[Resume]: ...
    def goes_on_from(self, checkpoint: str | None) -> bool: ...
    def on_train_begin(self) -> StepHooks | None: ...
    def on_step_end(self) -> None: ...
    def on_train_end(self) -> None: ...
    def before_evaluation(self, data: object) -> None: ...
    def after_evaluation(self, data: object, metrics: Mapping[str, Any] | None) -> None: ...
    def before_saving(self) -> None: ...


@dataclass
class TrainerSession:
    """One trainer's state. It lives on the trainer, and a copy or a pickle of the trainer begins without it."""

    owner: "weakref.ref[Trainer]"
    trial: TrialHooks | None = None
    winner: ExitStack | None = None
    """While the trainer holds a search's best model, this has the patches that give it that trial's values."""
    searched_data: dict[str, object] = field(default_factory=dict)
    """The data sets that a search's own functions have given the trainer, by attribute."""

    # What the batches have shown.
    most_rows: dict[str, int | None] = field(default_factory=dict)
    """For "train" and "eval", the most rows that fit in this rank's memory at once, after it has run out."""
    runs_collectives: bool | None = None
    """Whether a batch runs collectives of its own, as TRL's metrics do. It is None until a batch has run."""
    loss_is_by_row: bool | None = None
    """Whether the loss is a mean over rows although there is a label for each token. It is None until known."""

    # The model.
    wrapper: nn.Module | None = None
    """The DDP wrapper that Trainer made, to tell it from one that the user put there."""
    sharded_over: int | None = None
    """The generation of the process group over which the model is sharded, if it is."""
    saves_whole: bool = False
    """The model is a search's result, which must be saved whole although FSDP is set to save shards."""

    # The training in progress.
    steps_per_epoch: int | None = None
    """It is None unless the training is counted in epochs."""
    stock_step: Callable[..., torch.Tensor] | None = None
    """What surrounds Trainer's own training_step while a batch runs."""

    # Evaluations.
    evaluations: int = 0
    """How many have gone through Trainer's own loop."""
    cuts_evaluation: bool = False
    """Only the scheduler sees the evaluation in progress, so its batches may be cut by length."""
    batch_losses: dict[str, list[tuple[int, int, float]]] = field(default_factory=dict)
    """By the prefix of its metrics, the rows, labels and loss of each batch of the last evaluation."""
    batch_means: "list[BatchMean]" = field(default_factory=list)
    """The lists that a subclass filled in the last evaluation, if that ended in an uneven round."""
    eval_readers: "weakref.WeakKeyDictionary[Any, tuple[Reader, list[list[int]]]]" = field(
        default_factory=weakref.WeakKeyDictionary
    )
    """By loader, each reader with persistent workers, and the list from which it takes its batches."""
    eval_loaders: "dict[str, LoaderState]" = field(default_factory=dict)
    """What each evaluation set's loader carries into the next evaluation, if its workers persist."""
    eval_loaders_to_resume: set[str] = field(default_factory=set)
    """The sets whose states come from a checkpoint, and have not yet been given to workers."""

    @classmethod
    def of(cls, trainer: Trainer) -> "TrainerSession":
        session: TrainerSession | None = vars(trainer).get(_ATTRIBUTE)
        return session if session is not None and session.owner() is trainer else cls.start_anew(trainer)

    @classmethod
    def start_anew(cls, trainer: Trainer) -> "TrainerSession":
        """Forget all that was known, as a search does for each trial's model."""
        session = cls(weakref.ref(trainer))
        vars(trainer)[_ATTRIBUTE] = session
        return session

    def state_dict(self) -> dict[str, Any]:
        return {"eval_loaders": self.eval_loaders}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.eval_loaders |= state["eval_loaders"]
        self.eval_loaders_to_resume = set(state["eval_loaders"])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()
