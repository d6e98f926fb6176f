"""The settings that make real FSDP2 and real DeepSpeed shard a model, on CPUs too."""

import os

STRATEGIES = ["fsdp2", "zero1", "zero2", "zero3"]


def settings(strategy):
    """Return training arguments for a strategy. Call it in the rank, before any are built."""
    if strategy == "ddp":
        return {}
    if strategy.startswith("fsdp2"):
        if not os.environ.get("TEST_ON_GPU"):
            _allow_fsdp_on_the_cpu()
        config = {"version": 2}
        return {
            "fsdp": True,
            "fsdp_config": config | {"state_dict_type": "SHARDED_STATE_DICT"} if "parts" in strategy else config,
        }
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    zero = {"stage": int(strategy[-1]), "stage3_gather_16bit_weights_on_model_save": True}
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 5000)
    config = {
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 0},
        "zero_allow_untested_optimizer": True,
    }
    taken_from_arguments = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return {"deepspeed": config | dict.fromkeys([*taken_from_arguments, "gradient_clipping"], "auto")}


def _allow_fsdp_on_the_cpu():
    """accelerate chooses FSDP only where there is an accelerator, though FSDP2 itself needs none."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    stock = AcceleratorState.__init__
    if stock.__name__ == "choosing_fsdp":
        return

    def choosing_fsdp(state, *args, **options):
        stock(state, *args, **options)
        if options.get("fsdp_plugin") and not hasattr(state, "fsdp_plugin"):
            state.fsdp_plugin, state.distributed_type = options["fsdp_plugin"], DistributedType.FSDP
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = choosing_fsdp
