"""A trial on a few ranks, with the global batch that it would have on all."""

from collections.abc import Callable

from transformers import TrainingArguments

from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import contract
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.strategies import Strategy

# One batch is quicker than several small ones. The cap is there because a CPU that runs out of memory gets no
# second chance, and larger batches gain little.
_MOST_MERGED_ROWS = 32
# TRL's GRPO and RLOO generate for `steps_per_generation` batches at once.
_COUNTS_OF_BATCHES = ("gradient_accumulation_steps", "steps_per_generation")
_PADDING_COLLATORS = (
    *("default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding", "DataCollatorForSeq2Seq"),
    *("DataCollatorForTokenClassification", "DataCollatorForLanguageModeling"),
)


class _Raised(int):
    """A setting that was multiplied for a parallel trial. A copy of the arguments does not multiply it again."""

    factor: int

    def __deepcopy__(self, memo: object) -> "_Raised":
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)  # training_args.bin must load without this package


def raise_accumulation(args: TrainingArguments, factor: int) -> None:
    """Give a group's arguments the job's global batch before `__post_init__`, so that what it derives follows."""
    for name in _COUNTS_OF_BATCHES:
        if type(value := getattr(args, name, None)) is int:
            raised = _Raised(value * factor)
            raised.factor = factor
            setattr(args, name, raised)


def lower_accumulation(args: TrainingArguments) -> None:
    for name in _COUNTS_OF_BATCHES:
        if isinstance(value := getattr(args, name, None), _Raised):
            setattr(args, name, value // value.factor)


def accumulation_on_all_ranks(args: TrainingArguments) -> int:
    """Return the accumulation that the user has set, whether or not a parallel trial has raised it."""
    steps: int = args.gradient_accumulation_steps
    return steps // steps.factor if isinstance(steps, _Raised) else steps


class Merging:
    """Raises the batch size and the accumulation steps by `factor`, the number of ranks that each stands in for."""

    def __init__(self, strategy: Strategy, factor: int, patcher: Patcher) -> None:
        trainer = strategy.trainer
        self._trainer = trainer
        args = trainer.args
        self._size = args.per_device_train_batch_size
        accumulation = args.gradient_accumulation_steps
        is_raised = isinstance(accumulation, _Raised)
        self._accumulation = accumulation // accumulation.factor if is_raised else accumulation
        self.shards: int | None = None
        """How many ranks' batches each rank must still take in turn. It is None outside parallel trials."""
        self.merged_from: int | None = None
        """The batch size that the user asked for, if batches have been made larger."""
        if factor == 1 or args.accelerator_config.split_batches:  # the batch size is then already the global one
            return
        contract.require(contract.Feature.GROUPS)
        contract.require_generation_steps(args)
        sizes = range(1, factor + 1) if _can_merge(strategy) else [1]
        merged = max(n for n in sizes if factor % n == 0 and (n == 1 or n * self._size <= _MOST_MERGED_ROWS))
        self.shards = factor // merged
        patcher.set(args, "gradient_accumulation_steps", self._accumulation * self.shards)
        if getattr(args, "steps_per_generation", None) and not is_raised:
            patcher.set(args, "steps_per_generation", args.steps_per_generation * self.shards)
        if merged > 1:
            self.merged_from = self._size
            patcher.callback(internals.set_train_batch_size, trainer, internals.train_batch_size(trainer))
            patcher.set(args, "per_device_train_batch_size", self._size * merged)
            internals.set_train_batch_size(trainer, args.train_batch_size)

    def sampler(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        with Patcher() as patcher:  # grouping by length depends on both
            patcher.set(self._trainer.args, "per_device_train_batch_size", self._size)
            patcher.set(self._trainer.args, "gradient_accumulation_steps", self._accumulation)
            return original(*args, **kwargs)


def _can_merge(strategy: Strategy) -> bool:
    trainer = strategy.trainer
    kind = trainer.data_collator if hasattr(trainer.data_collator, "__name__") else type(trainer.data_collator)
    pads = kind.__module__.startswith("transformers.") and kind.__name__ in _PADDING_COLLATORS
    # A merged batch that does not fit must be split again, which a sharded model cannot do. And with
    # auto_find_batch_size, Trainer would take the merged size in a checkpoint for the user's.
    may_undo = not strategy.is_sharded and not trainer.args.auto_find_batch_size
    is_stock = not models.overrides(trainer, "get_train_dataloader") and not models.why_rows_may_interact(trainer)
    return pads and may_undo and is_stock
