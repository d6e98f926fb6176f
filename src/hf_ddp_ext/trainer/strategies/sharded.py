"""FSDP2 and DeepSpeed. Their own code sums the gradients; every rank must run every pass."""

from collections.abc import Callable, Sequence

import torch

from hf_ddp_ext.trainer.strategies.base import Strategy


class ShardedStrategy(Strategy):
    """Each rank holds a part of the weights, the gradients or the optimizer."""

    is_sharded = True

    def backward(self, run: Callable[[], None], roots: Sequence[torch.Tensor], is_trainers: bool) -> None:
        """A stand-in's loss has been multiplied by zero, and it has real labels, so it adds nothing."""
        run()


class FSDP2Strategy(ShardedStrategy):
    """torch's `fully_shard`."""

    kind, name = "fsdp2", "FSDP2"


class DeepSpeedStrategy(ShardedStrategy):
    """DeepSpeed's ZeRO."""

    kind, name = "deepspeed", "DeepSpeed"
