"""The interface of a strategy, which is also the strategy for one process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn
from transformers import Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.checkpoint import weights
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.session import TrainerSession


@dataclass
class Pass:
    """What a strategy must know about one micro-batch."""

    is_last: bool
    """The gradients must be averaged over the ranks when it ends."""
    may_overlap: bool
    """On all ranks it is a real batch, and none will be repeated, so gradients may be sent during backward."""
    has_weight: bool
    """False for a stand-in, and for a batch that the loss cannot use. It must leave the gradients as they were."""


class Strategy:
    """How a model's gradients and weights are shared between ranks. This class holds one whole model in one process."""

    name = "one process"
    is_sharded = False
    """Each forward pass runs collectives, so all ranks must run the same passes and none can repeat one by itself."""
    manages_batches = True
    """Uneven data, the loss scale, exact evaluation, whole checkpoints and recovery from failures are ours."""
    can_hold_best = True
    """The weights of a search's best trial can be gathered, and be given to a new model."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self.trainer = trainer
        self.group = group
        self.has_sent_gradients = False

    @property
    def session(self) -> TrainerSession:
        return TrainerSession.of(self.trainer)

    @property
    def saving_is_collective(self) -> bool:
        return False

    def saving_whole(self) -> AbstractContextManager[None]:
        """Surround the user's call of save_model()."""
        return nullcontext()

    def check_usable(self, builds_a_model: bool) -> None:
        """Raise if an earlier failure has left the model unusable, unless this call replaces it."""

    def before_trial(self, patcher: Patcher) -> None:
        """Prepare for a trial's `model_init`, once its values are in the arguments."""

    def follow_batch_settings(self, patcher: Patcher) -> None:
        """Take note that a parallel trial has changed the accumulation steps."""

    def before_wrapping(self, patcher: Patcher) -> None:
        """Prepare for Trainer to wrap the model. `patcher` lasts as long as the training loop."""

    def after_wrapping(self, patcher: Patcher) -> None:
        """Collective: take over the summing of gradients, just before on_train_begin."""

    def after_failure(self) -> None:
        """Drop whatever a failed call may have left half done, or bound to a process group that is gone."""

    @contextmanager
    def micro_batch(self, what: Pass) -> Iterator[None]:
        """Surround `training_step`. Leaving the last one of a step is collective."""
        self._pass = what
        yield

    def backward(self, run: Callable[[], None], roots: Sequence[torch.Tensor], is_trainers: bool) -> None:
        """Run a backward pass from `roots`: Trainer's own, or one of a subclass."""
        if self._pass.has_weight:
            run()
            return
        # Zero times NaN is NaN, and even a gradient of zeros would make the optimizer move a parameter.
        parameters = self.parameters()
        kept = [parameter.grad for parameter in parameters]
        try:
            for parameter in parameters:
                parameter.grad = None
            run()
        finally:
            for parameter, gradient in zip(parameters, kept, strict=True):
                parameter.grad = gradient

    def parameters(self) -> list[nn.Parameter]:
        """Return the model's parameters, and then those that only the optimizer has."""
        optimized = [each for group in self.trainer.optimizer.param_groups for each in group["params"]]
        return list({id(each): each for each in (*self.trainer.model.parameters(), *optimized)}.values())

    def buffer_state(self) -> object:
        """Return what `sync_buffers` must know about this rank."""
        return None

    def sync_buffers(self, states: Sequence[object], source: int) -> None:
        """Collective after a step: give all ranks the buffers of `source`."""

    def compare_weights(self) -> None:
        """Collective, at the end of training: warn if weights that should be equal on all ranks are not."""

    def set_up_trial(self, stock_set_up: Callable[[], None], patcher: Patcher) -> None:
        """Let Trainer build a trial's accelerator. `patcher` lasts as long as the trial."""
        stock_set_up()
        # The accelerator is new, so there is nothing to free, and a full garbage collection can outlast a trial.
        patcher.apply(self.trainer.accelerator, "free_memory", _skip_freeing)

    def renew_accelerator(self) -> None:
        """Build the accelerator anew, for the present arguments and the present process group."""
        self.trainer.create_accelerator_and_postprocess()

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Collective: give the trainer a new model."""
        model = build()
        internals.adopt_model(self.trainer, model)
        return model

    def whole_weights(self) -> dict[str, object]:
        """Collective: return, on rank 0, all that tells the trained model from a newly built one."""
        return weights.trained_state(self.trainer)

    def load_whole_weights(self, state: Mapping[str, object], source: int) -> None:
        """Collective: put what `whole_weights` returned, which rank `source` has, into a model from `build`."""
        others = {name: value for name, value in state.items() if not isinstance(value, torch.Tensor)}
        others = self.group.broadcast_object("the best model's weights", others, source)
        weights.load_state(self.trainer.model, {**state, **others})
        self.broadcast_weights(source)

    def why_cannot_load(self, checkpoint: str, can_read: Sequence[object]) -> str | None:
        """Collective: return why `read_checkpoint` cannot load a checkpoint, given which ranks can read it."""
        return None

    def read_checkpoint(self, checkpoint: str, source: int) -> None:
        """Collective: load a checkpoint that rank `source` can read into a model from `build`. Then `share_loaded`."""
        if self.group.rank == source:
            weights.load(self.trainer, checkpoint, lambda: internals.load_weights(self.trainer, checkpoint))
            weights.load_named_adapters(self.trainer.model, checkpoint)

    def share_loaded(self, source: int) -> None:
        self.broadcast_weights(source)

    def broadcast_weights(self, source: int) -> None:
        model = self.trainer.model
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
        buffers = [buffer for buffer in model.buffers() if id(buffer) in saved]  # a cache may differ in shape by rank
        self.group.broadcast("the best model's weights", [*model.parameters(), *buffers], source)

    def release_model(self) -> None:
        """Drop the model and all that was built on it, so that the next trial has the memory."""
        self.session.wrapper = None
        internals.release_model(self.trainer)


def _skip_freeing(original: object, *objects: object) -> tuple[object, ...]:
    return objects


class StockStrategy(Strategy):
    """Ranks agree on decisions and hangs are reported, but data, gradients and checkpoints are left to Trainer."""

    is_sharded = True
    manages_batches = False

    def __init__(self, trainer: Trainer, group: Group, name: str) -> None:
        super().__init__(trainer, group)
        self.name = name
        self.can_hold_best = name in ("DataParallel", "smddp")

    @property
    def saving_is_collective(self) -> bool:
        return self.trainer.is_fsdp_enabled and "FULL" in str(
            self.trainer.accelerator.state.fsdp_plugin.state_dict_type
        )

    def set_up_trial(self, stock_set_up: Callable[[], None], patcher: Patcher) -> None:
        stock_set_up()

    def release_model(self) -> None:
        self.trainer.accelerator.free_memory()
        super().release_model()
