"""Settings that must be the same on all ranks, compared before the first step."""

import hashlib
from enum import Enum

from hf_ddp_ext.log import ranks_by_value, table
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer.strategies import Strategy

DECIDE_SCORES = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "optim", "optim_args", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "fp16", "bf16", "max_steps", "num_train_epochs"),
    *("label_smoothing_factor", "load_best_model_at_end", "metric_for_best_model", "eval_strategy", "eval_steps"),
    *("seed", "data_seed", "neftune_noise_alpha", "dataloader_drop_last"),
)
MUST_AGREE = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "optim"),
    *("optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "fp16", "bf16"),
    *("max_steps", "num_train_epochs", "gradient_accumulation_steps", "label_smoothing_factor", "eval_on_start"),
    *("eval_strategy", "eval_steps", "eval_delay", "save_strategy", "save_steps", "save_only_model"),
    *("logging_strategy", "logging_steps", "load_best_model_at_end", "metric_for_best_model", "greater_is_better"),
    *("ddp_presharded_data", "ddp_bucket_cap_mb", "include_num_input_tokens_seen", "batch_eval_metrics"),
)
# Ranks that cut up one data set must cut it alike. With data of their own, they need not.
WHEN_SPLIT = ("per_device_train_batch_size", "dataloader_drop_last", "group_by_length", "train_sampling_strategy")
_ROWS_SHOWN = 12


def compare(strategy: Strategy, job: Job, data_is_split: bool, resumed_step: int | None) -> None:
    """Collective. Raises ValueError on all ranks, with the values by rank."""
    trainer = strategy.trainer
    group = job.group
    if group.size == 1:
        return
    args = trainer.args
    exempt = getattr(args, "ddp_may_differ", None) or ()
    compared = MUST_AGREE + WHEN_SPLIT if data_is_split else MUST_AGREE
    names = [name for name in compared if hasattr(args, name)]
    values = {name: show(getattr(args, name)) for name in names if name not in exempt}
    values["the step resumed from"] = str(resumed_step)
    # A model that stock shards by itself may differ by rank.
    for name, parameter in trainer.model.named_parameters() if strategy.manages_batches else ():
        frozen = "" if parameter.requires_grad else " frozen"
        values[f"parameter {name}"] = f"{list(parameter.shape)} {str(parameter.dtype).removeprefix('torch.')}{frozen}"
    digest = hashlib.sha256(repr(values).encode()).hexdigest()
    if len(set(group.all_gather_object("the comparison of settings", digest))) == 1:
        return

    everyone = group.all_gather_object("the comparison of settings", values)
    rows = []
    for name in dict.fromkeys(name for values in everyone for name in values):
        held = ranks_by_value((group.members[rank], each.get(name, "absent")) for rank, each in enumerate(everyone))
        if len(held) > 1:
            rows += [(name if index == 0 else "", ranks, value) for index, (value, ranks) in enumerate(held.items())]
    more = f"\n  and {len(rows) - _ROWS_SHOWN} more rows" if len(rows) > _ROWS_SHOWN else ""
    listed = table(rows[:_ROWS_SHOWN] or [("the order of the parameters", "", "differs")])
    raise ValueError(
        f"Settings that must agree differ between ranks:\n{listed}{more}\nBuild the same arguments and model on every "
        "rank. If a training argument differs on purpose, name it in ddp_may_differ."
    )


def show(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value.value if isinstance(value, Enum) else sorted(value.items()) if isinstance(value, dict) else value)
