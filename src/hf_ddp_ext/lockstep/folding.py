"""A trial on a few ranks, with the global batch that it would have on all."""

from typing import Any

from hf_ddp_ext.bridge import contract
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import memory, session

# One batch is quicker than several small ones. The cap is there because a CPU that runs out of memory gets no
# second chance, and larger batches gain little.
_MOST_MERGED_ROWS = 32
_PADDING_COLLATORS = (
    *("default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding", "DataCollatorForSeq2Seq"),
    *("DataCollatorForTokenClassification", "DataCollatorForLanguageModeling"),
)


def keep_global_batch(trainer: Any, hooks: Hooks, while_building: Hooks) -> tuple[int | None, int | None]:
    """Raise the batch size and the accumulation steps by the number of ranks that each rank stands in for.

    Returns how many ranks' batches each rank must still take in turn, and the batch size from before any merging.
    Each is None where it does not apply.
    """
    args, fold = trainer.args, session.of(trainer).fold
    if fold == 1 or args.accelerator_config.split_batches:  # the batch size is then already the global one
        return None, None
    size, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    merged = 1
    if _can_merge(trainer):
        merged = max(n for n in range(1, fold + 1) if fold % n == 0 and (n == 1 or n * size <= _MOST_MERGED_ROWS))

    def sampler(original: Any, *rest: Any) -> Any:
        with Hooks() as unfolded:  # grouping by length depends on both
            unfolded.set(args, "per_device_train_batch_size", size)
            unfolded.set(args, "gradient_accumulation_steps", accumulation)
            return original(*rest)

    while_building.around(trainer, contract.TRAIN_SAMPLER, sampler)
    hooks.callback(inside.set_batch_size, trainer)
    hooks.set(args, "per_device_train_batch_size", size * merged)
    hooks.set(args, "gradient_accumulation_steps", accumulation * fold // merged)
    inside.set_batch_size(trainer)
    return fold // merged, size if merged > 1 else None


def _can_merge(trainer: Any) -> bool:
    collator = trainer.data_collator
    kind = collator if hasattr(collator, "__name__") else type(collator)
    pads = kind.__module__.startswith("transformers.") and kind.__name__ in _PADDING_COLLATORS
    return pads and not inside.overrides(trainer, "get_train_dataloader") and not memory.why_rows_may_interact(trainer)
