"""What differs between one process, DDP, FSDP and DeepSpeed."""

from accelerate import DistributedType
from transformers import Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.trainer.strategies.base import StockStrategy, Strategy
from hf_ddp_ext.trainer.strategies.ddp import DDPStrategy
from hf_ddp_ext.trainer.strategies.sharded import DeepSpeedStrategy, FSDP2Strategy

__all__ = ["Strategy", "choose"]


def choose(trainer: Trainer, group: Group) -> Strategy:
    accelerator = trainer.accelerator
    parallelism = getattr(accelerator, "parallelism_config", None)
    left_to_stock = {
        "XLA": accelerator.distributed_type == DistributedType.XLA,
        "model parallelism": getattr(trainer, "is_tp_enabled", False) or (parallelism and parallelism.total_size > 1),
        "a model that was sharded as it was loaded": getattr(trainer, "is_distributed_loading_by_transformers", False),
        "FSDP1": trainer.is_fsdp_enabled and not accelerator.is_fsdp2,
        "DataParallel": trainer.args.n_gpu > 1,
        "smddp": getattr(accelerator.state, "backend", None) == "smddp",
    }
    if name := next((name for name, used in left_to_stock.items() if used), None):
        return StockStrategy(trainer, group, name)
    if trainer.is_deepspeed_enabled:
        return DeepSpeedStrategy(trainer, group)
    if trainer.is_fsdp_enabled:
        return FSDP2Strategy(trainer, group)
    return DDPStrategy(trainer, group) if group.size > 1 else Strategy(trainer, group)
