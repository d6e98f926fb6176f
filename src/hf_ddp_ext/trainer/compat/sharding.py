"""The private parts of DeepSpeed and of Trainer's support for it and for FSDP2."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_utils import HPSearchBackend

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.patching import Patcher

_BATCH_KEYS = ("train_batch_size", "gradient_accumulation_steps")


def forget_destroyed_groups() -> None:
    """DeepSpeed keeps a copy of the default group for the life of the process."""
    groups = sys.modules.get("deepspeed.utils.groups")
    if groups is not None and groups._WORLD_GROUP not in compat.all_groups():
        vars(groups)["_WORLD_GROUP"] = None


def forget_model(model: nn.Module) -> None:
    """ZeRO-3 keeps a global stack of the modules that are running, and an interrupted forward pass stays on it."""
    if offload := sys.modules.get("deepspeed.runtime.zero.parameter_offload"):
        own = set(model.modules())
        offload.FWD_MODULE_STACK[:] = [module for module in offload.FWD_MODULE_STACK if module not in own]


def renew_deepspeed(trainer: Trainer) -> None:
    """Build the configuration and the accelerator anew, as Trainer does for each trial."""
    with Patcher() as patcher:
        patcher.set(trainer, "hp_search_backend", HPSearchBackend.OPTUNA)
        patcher.set(trainer, "hp_space", lambda trial: {})
        patcher.callback(setattr, trainer, "_trial", None)
        type(trainer)._hp_search_setup(trainer, SimpleNamespace(params={}))


def follow_batch_settings(trainer: Trainer, patcher: Patcher) -> None:
    """Put a parallel trial's ranks and accumulation steps into DeepSpeed's configuration, which checks them."""
    args = trainer.args
    settings = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
    patcher.callback(
        settings.config.update, {key: settings.config[key] for key in _BATCH_KEYS if key in settings.config}
    )
    steps = args.gradient_accumulation_steps
    settings.config.update(zip(_BATCH_KEYS, (args.train_batch_size * steps * args.world_size, steps), strict=True))
    settings.mismatches[:] = [text for text in settings.mismatches if not any(key in text for key in _BATCH_KEYS)]


def start_engine(trainer: Trainer) -> None:
    """Wrap the model as train() would. Under ZeRO 1 and 2 nothing else can, and save_model() needs it."""
    from transformers.integrations.deepspeed import deepspeed_init

    optimizer, scheduler = deepspeed_init(trainer, num_training_steps=max(1, trainer.args.max_steps))
    schedulers = [scheduler] if type(scheduler).__name__ == "DummyScheduler" else []  # DeepSpeed builds that one
    engine, *_ = trainer.accelerator.prepare(trainer.model, optimizer, *schedulers)
    trainer.deepspeed = trainer.model_wrapped = engine
    trainer.optimizer = trainer.lr_scheduler = None


def load_zero_checkpoint(model: nn.Module, checkpoint: str, is_reader: bool, source: int) -> None:
    """Collective: load a ZeRO checkpoint of any number of ranks. Only rank `source` reads, one tensor at a time."""
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    saved = {}
    if is_reader:
        saved = get_fp32_state_dict_from_zero_checkpoint(checkpoint, exclude_frozen_parameters=True, lazy_mode=True)
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            with deepspeed.zero.GatheredParameters([tensor], modifier_rank=source):  # nothing, unless it is partitioned
                if name in saved:
                    tensor.copy_(saved[name].contiguous())


def shard(trainer: Trainer) -> None:
    """Wrap the model for FSDP2 as train() would. Some versions of accelerate insist on an optimizer beside it."""
    placeholder = torch.optim.SGD(trainer.model.parameters())
    model, _ = trainer.accelerator.prepare(trainer.model, placeholder)
    trainer.accelerator._optimizers.clear()
    trainer.model = trainer.model_wrapped = trainer.callback_handler.model = model
    if hasattr(model, "generate"):
        torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")


def is_fsdp_file(checkpoint: str) -> bool:
    """Tell whether FSDP's weights are in one file, which rank 0 reads, and not in a folder that all ranks read."""
    return Path(checkpoint, "pytorch_model_fsdp.bin").is_file()
