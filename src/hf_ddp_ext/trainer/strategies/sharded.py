"""FSDP2 and DeepSpeed. Their own code sums the gradients, and every rank must run every pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from transformers import Trainer

from hf_ddp_ext.distributed import zero
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import notes
from hf_ddp_ext.trainer.compat import sharding
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies.base import Strategy


class ShardedStrategy(Strategy):
    """Each rank holds a part of the weights, the gradients or the optimizer."""

    is_sharded = True

    def check_usable(self, builds_a_model: bool) -> None:
        sharded_over = notes.of(self.trainer).sharded_over
        if sharded_over is None or sharded_over == self.group.generation:
            return
        if not builds_a_model:
            raise RuntimeError(
                f"This trainer's model is sharded by {self.name} over a process group that has since been replaced, "
                "after a failure or at the end of a parallel trial. Build a new trainer, and load a checkpoint."
            )
        self.release_model()
        self.renew_accelerator()

    def before_wrapping(self, patcher: Patcher) -> None:
        notes.of(self.trainer).sharded_over = self.group.generation

    def backward(self, run: Callable[[], None], roots: Sequence[torch.Tensor], is_trainers: bool) -> None:
        """A stand-in's loss has been multiplied by zero, and it has real labels, so it adds nothing."""
        run()

    def set_up_trial(self, stock_set_up: Callable[[], None], patcher: Patcher) -> None:
        stock_set_up()

    def release_model(self) -> None:
        notes.of(self.trainer).sharded_over = None
        self.trainer.accelerator.free_memory()
        super().release_model()


class FSDP2Strategy(ShardedStrategy):
    """torch's `fully_shard`."""

    kind, name = "fsdp2", "FSDP2"

    @property
    def _saves_whole(self) -> bool:
        return "FULL" in str(self.trainer.accelerator.state.fsdp_plugin.state_dict_type)

    @property
    def saving_is_collective(self) -> bool:
        return self._saves_whole or notes.of(self.trainer).holds_search_result

    @contextmanager
    def saving_whole(self) -> Iterator[None]:
        """With a sharded state dict, stock's save_model() writes nothing, which would lose a search's result."""
        from torch.distributed.fsdp import StateDictType

        with Patcher() as patcher:
            patcher.set(self.trainer.accelerator.state.fsdp_plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
            yield

    def why_cannot_load(self, checkpoint: str, can_read: Sequence[object]) -> str | None:
        is_file = self.group.broadcast_object("the best checkpoint", sharding.is_fsdp_file(checkpoint))
        if any(can_read) and not (can_read[0] if is_file else all(can_read)):
            return "is not on a disk that all ranks share, which FSDP2 needs"
        return super().why_cannot_load(checkpoint, can_read)

    def adopt(self, build: Callable[[], nn.Module], checkpoint: str | None = None, source: int = 0) -> None:
        self.renew_accelerator()
        internals.adopt_model(self.trainer, build())
        if checkpoint is not None:
            sharding.shard(self.trainer)
            internals.load_best_weights(self.trainer, checkpoint)
            notes.of(self.trainer).sharded_over = self.group.generation
            notes.of(self.trainer).holds_search_result = True


class DeepSpeedStrategy(ShardedStrategy):
    """DeepSpeed's ZeRO."""

    kind, name = "deepspeed", "DeepSpeed"

    def __init__(self, trainer: Trainer, group: Group) -> None:
        super().__init__(trainer, group)
        sharding.forget_destroyed_groups()

    @property
    def saving_is_collective(self) -> bool:
        return bool(self.trainer.accelerator.state.deepspeed_plugin.zero_stage == 3)

    def before_trial(self, patcher: Patcher) -> None:
        """Under ZeRO-3, from_pretrained reads the configuration, and that happens before Trainer renews it."""
        self.renew_accelerator()
        self.follow_batch_settings(patcher)

    def release_model(self) -> None:
        if self.trainer.model is not None:
            sharding.forget_model(self.trainer.model)
        super().release_model()

    def renew_accelerator(self) -> None:
        sharding.renew_deepspeed(self.trainer)

    def follow_batch_settings(self, patcher: Patcher) -> None:
        sharding.follow_batch_settings(self.trainer, patcher)

    def adopt(self, build: Callable[[], nn.Module], checkpoint: str | None = None, source: int = 0) -> None:
        zero.agree_on_ids(self.group)
        self.renew_accelerator()
        internals.adopt_model(self.trainer, model := build())
        if checkpoint is not None:
            sharding.load_zero_checkpoint(model, checkpoint, self.group.rank == source, source)
            whole = [each for each in (*model.parameters(), *model.buffers()) if not hasattr(each, "ds_id")]
            self.group.broadcast("the best model's weights", whole, source)
            sharding.start_engine(self.trainer)
            notes.of(self.trainer).sharded_over = self.group.generation
