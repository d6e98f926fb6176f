"""Dealing out the rows of an evaluation. Each row counts once, and ranks run batches of the same number and size.

The batches are those of one process. In the last rounds, a rank that has none of them runs a copy, which is dropped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from transformers import DataCollatorWithPadding, Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer import models, notes, reading
from hf_ddp_ext.trainer.batches import BatchMeter, MicroBatch
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Loader, Sharing
from hf_ddp_ext.trainer.eval_workers import EvalWorkers
from hf_ddp_ext.trainer.reading import Reader
from hf_ddp_ext.trainer.strategies import Strategy

# Padding on the right leaves these models' results alone. With others, such as FNet and ConvBERT, it does not.
BLIND_TO_PADDING = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "albert", "electra", "mpnet")


@dataclass
class Turn:
    """This rank's part in one round. In each round all ranks run one batch, unless no code could tell."""

    batch: MicroBatch | None
    place: int | None
    """The batch's number among those of all ranks. It is None for a copy."""
    real_rows: int | None = None
    """How many rows of the round are real, if some are copies. They are those of the lowest ranks."""
    is_last: bool = False


class EvalBatches:
    """One rank's turns in an evaluation. Building it and iterating over it are collective."""

    def __init__(self, strategy: Strategy, job: Job, loader: Loader, meter: BatchMeter) -> None:
        trainer, group = strategy.trainer, job.group
        self._trainer, self._job, self._group, self._meter = trainer, job, group, meter
        self._needs_copies = group.size > 1 and (strategy.is_sharded or models.evaluation_runs_user_code(trainer))
        self._keeps_examples = bool(trainer.args.auto_find_batch_size)
        self.order: list[int] | None = None
        """The data set's index for each row of all batches, if the results must be put back in that order."""
        self._rounds: list[tuple[list[int], int | None, int | None]] | None = None
        self._workers, sharing = EvalWorkers(trainer, loader), loaders.sharing(loader)
        self._is_own = sharing is Sharing.OWN or loaders.is_split_by_node(loaders.dataset_of(loader))
        if (shard := reading.ray_shard(loader, trainer.args.eval_batch_size)) is not None:
            self.reader = Reader(shard, group)
        elif (batches := self._index_batches(loader)) is not None:
            self._rounds = list(self._deal(batches))
            own = [rows for rows, _, _ in self._rounds if rows]
            self.reader = self._workers.reader(own, group, self._keeps_examples)
        elif loaders.is_split_by_node(loaders.dataset_of(loader)) and loaders.is_prepared(loader):
            self.reader = Reader(loaders.whole(loader, group.size, keep_last=True), group)
        elif sharing in (Sharing.DISPATCHED, Sharing.STRIDED) or loaders.is_sharded_stream(loader):
            loaders.seed_stream(loader, 0)
            self.reader = reading.stream_reader(loader, group, keep_last=True, keeps_examples=self._keeps_examples)
        else:
            self.reader = Reader(loader, group, keeps_examples=self._keeps_examples)

    def _index_batches(self, loader: Loader) -> list[list[int]] | None:
        """Return the indices of all ranks' batches, if the data is indexed and the ranks share it."""
        if type(loader) is DataLoader and type(loader.sampler) is DistributedSampler and loader.batch_size:
            return list(BatchSampler(range(len(loader.dataset)), loader.batch_size, drop_last=False))  # type: ignore[arg-type]
        if loaders.sharing(loader) is not Sharing.SPLIT:
            return None
        sampler = loaders.batch_sampler_of(loaders.whole(loader, self._group.size, keep_last=True))
        if sampler is None:  # the data set yields whole batches
            return None
        batches, kind = [list(batch) for batch in sampler], type(getattr(sampler, "sampler", None))
        if type(sampler) is not BatchSampler or kind is not SequentialSampler:
            batches = self._group.broadcast_object("the order of the rows", batches)  # it may be random
            if kind is LengthGroupedSampler and not self._trainer.args.eval_do_concat_batches:
                # Results that stay in their batches cannot be put back in order.
                batches = list(BatchSampler(range(len(loader.dataset)), sampler.batch_size, drop_last=False))
            elif kind is LengthGroupedSampler:
                self.order = [index for batch in batches for index in batch]
        elif _may_sort_by_length(self._trainer) and (lengths := _lengths(loader.dataset)):
            self.order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
            batches = list(BatchSampler(self.order, sampler.batch_size, drop_last=False))
        return batches

    def _deal(self, batches: list[list[int]]) -> Iterator[tuple[list[int], int | None, int | None]]:
        rank, size = self._group.rank, self._group.size
        for first in range(0, len(batches), size):
            turn = batches[first : first + size]
            # A last batch that is shorter than the others gets a round of its own.
            is_short = (
                self._needs_copies and len(turn) > 1 and first + size >= len(batches) and len(turn[-1]) != len(turn[0])
            )
            for start, part in ((0, turn[:-1]), (len(turn) - 1, turn[-1:])) if is_short else ((0, turn),):
                real_rows = sum(map(len, part)) if len(part) < size else None
                if rank < len(part):
                    yield part[rank], first + start + rank, real_rows
                else:
                    yield part[0] if self._needs_copies else [], None, real_rows

    @property
    def ranks_run_freely(self) -> bool:
        """Ranks need not wait for each other between batches."""
        must_compare = self._needs_copies or self.reader.dispatched or self._trainer.args.batch_eval_metrics
        return self._rounds is not None or not must_compare

    def may_drop(self, batch: MicroBatch) -> bool:
        """Tell whether stock would not have run this batch, which a loss of the user's may be unable to take."""
        args = self._trainer.args
        is_dropped = args.dataloader_drop_last and batch.rows < args.eval_batch_size
        return bool(is_dropped) and self.order is None and not models.has_stock_loss(self._trainer)

    def end_workers(self) -> None:
        self._workers.end(self.reader)

    def length(self) -> int | None:
        return self.reader.length()

    def __iter__(self) -> Iterator[Turn]:
        read, group = self.reader.open(), self._group
        if self._rounds is not None:
            for number, (rows, place, real_rows) in enumerate(self._rounds, 1):
                batch = reading.measured([next(read)], self._meter)[0] if rows else None
                yield Turn(batch, place, real_rows, number == len(self._rounds))
            next(read, None)  # a loader with no batch for this rank must still draw its seed
            self._workers.note(self.reader)
        elif self.ranks_run_freely:
            for number, each in enumerate(read):
                yield Turn(reading.measured([each], self._meter)[0], number * group.size + group.rank)
        else:
            yield from self._agreed_turns(read)

    def _agreed_turns(self, read: Iterator[reading.Collated]) -> Iterator[Turn]:
        """Nobody knows in advance how a stream or the user's own loader ends, so ranks compare each round."""
        group = self._group
        for number in count():
            taken = []
            for each in islice(read, self.reader.batches_per_turn):
                taken.append(each)
                self._job.progress()
            own = next(iter(self.reader.deal(reading.measured(taken, self._meter))), None)
            may_gather = notes.of(self._trainer).runs_collectives is not False
            answers = group.all_gather_object("evaluation", (own.rows if own else 0, may_gather))
            sizes = [rows for rows, _ in answers]
            if not any(sizes):
                return
            place = number * group.size + group.rank
            # The user's own loader may differ in size in every round. That matters only if batches run collectives.
            sizes_matter = not self._is_own or any(may_gather for _, may_gather in answers)
            sizes = [size if sizes_matter else bool(size) for size in sizes]
            if not self._needs_copies or len(set(sizes)) == 1:
                yield Turn(own, place if own else None)
                continue
            for size in sorted(set(sizes) - {0}, reverse=True):
                holders = [rank for rank, each in enumerate(sizes) if each == size]
                borrowed = reading.borrow(group, own, holders[0])
                comes_first = len(holders) in (1, holders[-1] + 1)  # the real rows, or else a copy of them
                real_rows = size * len(holders) if sizes_matter and comes_first else None
                yield Turn(own, place, real_rows) if group.rank in holders else Turn(borrowed, None, real_rows)


def _may_sort_by_length(trainer: Trainer) -> bool:
    """Rows of like length need less padding. Generation pays for that at every token, and training again and again."""
    args, model, collator = trainer.args, models.base_model(trainer), trainer.data_collator
    config = getattr(model, "config", None)
    is_watched = trainer.preprocess_logits_for_metrics or models.overrides(trainer, "prediction_step")
    if args.batch_eval_metrics or not args.eval_do_concat_batches or is_watched or not models.has_stock_loss(trainer):
        return False
    if getattr(args, "predict_with_generate", False):
        return bool(getattr(config, "is_encoder_decoder", False)) and not internals.generation_is_special(trainer)
    return bool(
        trainer.is_in_train
        and config is not None
        and type(model).__name__.endswith("ForSequenceClassification")
        and config.model_type in BLIND_TO_PADDING
        and not (config.output_hidden_states or config.output_attentions or args.include_for_metrics)
        and type(collator) is DataCollatorWithPadding
        and collator.tokenizer.padding_side == "right"
        and "attention_mask" in collator.tokenizer.model_input_names
        and not models.overrides(trainer, "get_eval_dataloader")
        and not models.why_rows_may_interact(trainer)
    )


def _lengths(dataset: Loader) -> list[int] | None:
    """Return the rows' lengths, but only where they are cheap to find."""
    if isinstance(dataset, list) and all(isinstance(row, dict) and "input_ids" in row for row in dataset):
        return [len(row["input_ids"]) for row in dataset]
    if "input_ids" in getattr(dataset, "column_names", ()) and dataset.format["type"] != "custom":
        column = dataset.select_columns("input_ids").with_format("arrow")
        return [
            size for part in column.iter(4096) for size in part["input_ids"].combine_chunks().value_lengths().tolist()
        ]
    return None
