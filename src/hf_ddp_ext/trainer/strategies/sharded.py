"""FSDP2 and DeepSpeed. Their own code sums the gradients, and every rank must run every pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import torch
from torch import nn
from transformers import Trainer

from hf_ddp_ext.distributed import zero
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.checkpoint import weights
from hf_ddp_ext.trainer.compat import sharding
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies.base import Strategy


class ShardedStrategy(Strategy):
    """Each rank holds a part of the weights, the gradients or the optimizer."""

    is_sharded = True

    def check_usable(self, builds_a_model: bool) -> None:
        sharded_over = self.session.sharded_over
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
        self.session.sharded_over = self.group.generation

    def backward(self, run: Callable[[], None], roots: Sequence[torch.Tensor], is_trainers: bool) -> None:
        """A stand-in's loss has been multiplied by zero, and it has real labels, so it adds nothing."""
        run()

    def set_up_trial(self, stock_set_up: Callable[[], None], patcher: Patcher) -> None:
        stock_set_up()

    def whole_weights(self) -> dict[str, object]:
        """Only one tensor at a time is whole on a device."""
        state = {}
        with self.group.waiting("the best model's weights"), torch.no_grad():
            for name, part in weights.trained_state(self.trainer).items():
                if isinstance(part, torch.Tensor):
                    with self._gathered(part) as whole:
                        state[name] = whole.to("cpu", copy=True) if self.group.rank == 0 else None
        return dict(state)

    def load_whole_weights(self, state: Mapping[str, object], source: int) -> None:
        own = weights.state_by_name(self.trainer.model)
        for name in self.group.broadcast_object("the best model's weights", list(state), source):
            shape = getattr(own[name], "ds_shape", own[name].shape)
            whole = torch.empty(shape, dtype=own[name].dtype, device=self.group.device)
            if self.group.rank == source:
                whole.copy_(cast(torch.Tensor, state[name]))
            self.group.broadcast("the best model's weights", [whole], source)
            with self.group.waiting("the best model's weights"), torch.no_grad():
                self._assign(own[name], whole)

    def _gathered(self, part: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        raise NotImplementedError

    def _assign(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        raise NotImplementedError

    def release_model(self) -> None:
        self.session.sharded_over = None
        self.trainer.accelerator.free_memory()
        super().release_model()


class FSDP2Strategy(ShardedStrategy):
    """torch's `fully_shard`."""

    name = "FSDP2"

    @property
    def _saves_whole(self) -> bool:
        return "FULL" in str(self.trainer.accelerator.state.fsdp_plugin.state_dict_type)

    @property
    def saving_is_collective(self) -> bool:
        return self._saves_whole or self.session.saves_whole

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
        return None

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        self.renew_accelerator()
        return super().build(build)

    def load_whole_weights(self, state: Mapping[str, object], source: int) -> None:
        self._shard()
        super().load_whole_weights(state, source)

    def read_checkpoint(self, checkpoint: str, source: int) -> None:
        self._shard()
        internals.load_best_weights(self.trainer, checkpoint)

    def share_loaded(self, source: int) -> None:
        """Each rank has read its own part."""

    def _shard(self) -> None:
        sharding.shard(self.trainer)
        self.session.sharded_over = self.group.generation
        self.session.saves_whole = True

    def _gathered(self, part: torch.Tensor) -> AbstractContextManager[torch.Tensor]:
        from torch.distributed.tensor import DTensor

        # An offloaded part must be on the device of its mesh for the collective.
        return nullcontext(part.to(part.device_mesh.device_type).full_tensor() if isinstance(part, DTensor) else part)  # type: ignore[attr-defined]

    def _assign(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if isinstance(part, DTensor):
            part.to_local().copy_(distribute_tensor(whole, part.device_mesh, part.placements).to_local())
        else:
            part.copy_(whole)


class DeepSpeedStrategy(ShardedStrategy):
    """DeepSpeed's ZeRO."""

    name = "DeepSpeed"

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

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        zero.agree_on_ids(self.group)
        self.renew_accelerator()
        return super().build(build)

    def load_whole_weights(self, state: Mapping[str, object], source: int) -> None:
        super().load_whole_weights(state, source)
        self._start_engine()

    def read_checkpoint(self, checkpoint: str, source: int) -> None:
        sharding.load_zero_checkpoint(self.trainer.model, checkpoint, self.group.rank == source, source)

    def share_loaded(self, source: int) -> None:
        model = self.trainer.model
        whole = [each for each in (*model.parameters(), *model.buffers()) if not hasattr(each, "ds_id")]
        self.group.broadcast("the best model's weights", whole, source)
        self._start_engine()

    def _start_engine(self) -> None:
        sharding.start_engine(self.trainer)
        self.session.sharded_over = self.group.generation

    @contextmanager
    def _gathered(self, part: torch.Tensor, modifier: int | None = None) -> Iterator[torch.Tensor]:
        import deepspeed

        with deepspeed.zero.GatheredParameters([part], modifier_rank=modifier):  # nothing, unless it is partitioned
            yield part.data

    def _assign(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        with self._gathered(part, modifier=0) as gathered:
            gathered.copy_(whole)
