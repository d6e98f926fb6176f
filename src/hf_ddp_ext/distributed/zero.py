"""DeepSpeed's private counters. `optimize` needs this too, so it imports neither DeepSpeed nor transformers."""

import sys
from types import SimpleNamespace

from hf_ddp_ext.distributed.group import Group


def agree_on_ids(group: Group) -> None:
    """Collective: ZeRO-3 numbers parameters and modules from two counters, which parallel trials advance unequally."""
    offload = sys.modules.get("deepspeed.runtime.zero.parameter_offload")
    parameters = SimpleNamespace(param_id=0)
    modules = [0]
    if offload:
        parameters = sys.modules["deepspeed.runtime.zero.partition_parameters"].Init
        register = getattr(offload.DeepSpeedZeRoOffload, "_register_deepspeed_module", None)
        (modules,) = getattr(register, "__defaults__", None) or (modules,)  # the counter is a default argument
    counters = group.all_gather_object("the end of the search", (parameters.param_id, modules[0]))
    parameters.param_id, modules[0] = map(max, zip(*counters, strict=True))
