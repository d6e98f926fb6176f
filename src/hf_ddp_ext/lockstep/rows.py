"""Sharing out the rows of an evaluation: each goes to one rank, once."""

from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler
from transformers import DataCollatorWithPadding

from hf_ddp_ext.bridge import loaders
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.loaders import Sharing
from hf_ddp_ext.lockstep import memory
from hf_ddp_ext.lockstep.sources import Source, ray_shard
from hf_ddp_ext.sync.group import Group

# Padding on the right leaves these models' results alone. With others, such as FNet and ConvBERT, it does not.
BLIND_TO_PADDING = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "albert", "electra", "mpnet")


def for_evaluation(trainer: Any, loader: Any, group: Group) -> tuple[Source, list[int] | None]:
    """Collective: this rank's batches, and the data set's index for each row of all batches, where that is known.

    Batch n of all is batch n // ranks of rank n % ranks.
    """
    sharing = Sharing.STRIDED if loaders.is_sharded_stream(loader) else loaders.sharing(loader)
    if (shard := ray_shard(loader, trainer.args.eval_batch_size)) is not None:
        return Source(shard, Sharing.OWN, group.rank, group.size), None
    batches = None
    if sharing is Sharing.SPLIT:
        sampler = loaders.batch_sampler_of(loaders.whole(loader, group.size, keep_last=True))
        if sampler is None:  # the data set yields whole batches
            return Source(loader, Sharing.OWN, group.rank, group.size), None
        batches = [list(batch) for batch in sampler]
        if type(sampler) is not BatchSampler or type(sampler.sampler) is not SequentialSampler:
            batches = group.share("the order of the rows", batches)  # it may be random
        elif _batches_by_length(trainer) and (lengths := _lengths(loader.dataset)):
            order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
            batches = list(BatchSampler(order, sampler.batch_size, drop_last=False))
    elif type(getattr(loader, "sampler", None)) is DistributedSampler and loader.batch_size:
        batches = list(BatchSampler(range(len(loader.dataset)), loader.batch_size, drop_last=False))
    elif sharing is not Sharing.OWN:
        own = loaders.is_split_by_node(loaders.dataset_of(loader))
        loader, sharing = loaders.whole(loader, group.size, keep_last=True), Sharing.OWN if own else sharing
    if batches is None:
        return Source(loader, sharing, group.rank, group.size), None
    loader = loaders.rebuild(loader, batch_sampler=batches[group.rank :: group.size], persistent_workers=False)
    return Source(loader, Sharing.OWN, group.rank, group.size), [index for batch in batches for index in batch]


def _batches_by_length(trainer: Any) -> bool:
    """Rows of like length need less padding. Generation pays for that at every token, and training again and again."""
    args = trainer.args
    if args.batch_eval_metrics or not args.eval_do_concat_batches:
        return False
    if getattr(args, "predict_with_generate", False):
        return True
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    config, collator = getattr(model, "config", None), trainer.data_collator
    return (
        trainer.is_in_train
        and type(model).__name__.endswith("ForSequenceClassification")
        and getattr(config, "model_type", None) in BLIND_TO_PADDING
        and not (model.config.output_hidden_states or model.config.output_attentions or args.include_for_metrics)
        and type(collator) is DataCollatorWithPadding
        and collator.tokenizer.padding_side == "right"
        and "attention_mask" in collator.tokenizer.model_input_names
        and not any(inside.overrides(trainer, name) for name in ("prediction_step", "get_eval_dataloader"))
        and not memory.why_rows_may_interact(trainer)
    )


def _lengths(dataset: Any) -> list[int] | None:
    """Only where they are cheap to find."""
    if isinstance(dataset, list) and all(isinstance(row, dict) and "input_ids" in row for row in dataset):
        return [len(row["input_ids"]) for row in dataset]
    if "input_ids" in getattr(dataset, "column_names", ()) and dataset.format["type"] != "custom":
        column = dataset.select_columns("input_ids").with_format("arrow")
        return [
            size for part in column.iter(4096) for size in part["input_ids"].combine_chunks().value_lengths().tolist()
        ]
    return None
