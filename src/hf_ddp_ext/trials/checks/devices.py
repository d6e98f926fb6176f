"""Two ways of loading a model that go by ranks, and go wrong when a trial has only some of the job's."""

import os

from accelerate.utils import parse_flag_from_env
from transformers import Trainer

from hf_ddp_ext.errors import SearchRefused


def refuse_loading_on_first_rank(trainer: Trainer) -> None:
    """Call it on a group's leader. transformers loads on local rank 0, and FSDP broadcasts from the leader."""
    is_on = trainer.is_fsdp_enabled and parse_flag_from_env("FSDP_CPU_RAM_EFFICIENT_LOADING")
    if is_on and os.environ.get("LOCAL_RANK", "0") != "0":
        raise SearchRefused(
            "With FSDP's cpu_ram_efficient_loading only the first rank of a host reads the weights, so this group of "
            "ranks would train without them. Turn that off, give each trial whole hosts, or use `hf-ddp sweep`."
        )


def refuse_another_ranks_device(trainer: Trainer) -> None:
    """Raise if the whole model is on another rank's device. One spread over several is the user's arrangement."""
    own = trainer.args.device
    devices = {each.device for each in trainer.model.parameters() if each.device.index is not None}
    if own.index is not None and len(devices) == 1 and own not in devices:
        raise SearchRefused(
            f"The model is on {devices.pop()}, but this rank's device is {own}. Under ranks_per_trial, process_index "
            "counts within the trial's own ranks. In device_map, use local_process_index or args.device."
        )
