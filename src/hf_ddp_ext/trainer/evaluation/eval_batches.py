"""Dealing out the rows of an evaluation. Each row counts once, and ranks run batches of the same number and size.

The batches are those of one process. In the last rounds, a rank that has none of them runs a copy, which is dropped.
Rows that a sampler repeats, such as the prompts of a group of completions, stay in one round.
"""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, groupby, islice
from typing import TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from transformers import DataCollatorWithPadding, Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Loader, Sharing
from hf_ddp_ext.trainer.data import reading
from hf_ddp_ext.trainer.data.batches import BatchMeter, MicroBatch
from hf_ddp_ext.trainer.data.reading import Reader
from hf_ddp_ext.trainer.evaluation.eval_workers import EvalWorkers
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trainer.strategies import Strategy

T = TypeVar("T")

# Padding on the right leaves these models' results alone. With others, such as FNet and ConvBERT, it does not.
BLIND_TO_PADDING = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "albert", "electra", "mpnet")


@dataclass
class RankRound:
    """This rank's part in one round. In each round all ranks run one batch, unless no code could tell."""

    batch: MicroBatch | None
    place: int | None
    """The batch's number among those of all ranks. It is None for a copy."""
    real_rows: int | None = None
    """How many rows of the round are real, if some are copies. They are those of the lowest ranks."""
    is_last: bool = False
    is_uneven: bool = False
    """The round has a short batch or copies, so that it has fewer real rows than the others."""


@dataclass
class _Share:
    """This rank's part in a round of an indexed data set, before the rows are read."""

    indices: list[int]
    place: int | None
    real_rows: int | None
    is_uneven: bool


class EvalBatches:
    """One rank's rounds in an evaluation. Building it and iterating over it are collective."""

    def __init__(self, strategy: Strategy, job: Job, loader: Loader, meter: BatchMeter) -> None:
        trainer = strategy.trainer
        group = job.group
        self._trainer = trainer
        self._job = job
        self._group = group
        self._meter = meter
        self._needs_copies = group.size > 1 and (strategy.is_sharded or models.evaluation_runs_user_code(trainer))
        self._keeps_examples = bool(trainer.args.auto_find_batch_size)
        self.order: list[int] | None = None
        """The data set's index for each row of all batches, if the results must be put back in that order."""
        self._batch_size = loaders.batch_size_of(loader, group.size) or trainer.args.eval_batch_size
        self._rounds: list[_Share] | None = None
        self._padded_indices: list[int] = []
        self.stock_drops_uneven = False
        """Stock would run the even rounds, of which there are some, and no others."""
        self.padded: RankRound | None = None
        """Stock's last round, if it is padded and the trainer may keep tallies. It is read after the last round."""
        self._workers = EvalWorkers(trainer, loader)
        sharing = loaders.sharing(loader)
        self._is_own = sharing is Sharing.OWN or loaders.is_split_by_node(loaders.dataset_of(loader))
        if (shard := reading.ray_shard(loader, trainer.args.eval_batch_size)) is not None:
            self.reader = Reader(shard, group)
        elif (batches := self._index_batches(loader)) is not None:
            drops_short = loaders.drops_short_batches(loader)
            if drops_short and self.order is None:  # a sampler over several data sets has a short batch for each
                batches.sort(key=lambda batch: len(batch) < self._batch_size)
            self._rounds = list(self._deal(batches, drops_short))
            self.stock_drops_uneven = drops_short and bool(batches) and not self._rounds[0].is_uneven
            if self._needs_copies and models.may_keep_tallies(trainer) and loaders.pads_last_round(loader):
                self._pad_as_stock(batches)
            own = [*(share.indices for share in self._rounds), self._padded_indices]
            self.reader = self._workers.reader([rows for rows in own if rows], group, self._keeps_examples)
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
        batches = [list(batch) for batch in sampler]
        kind = type(getattr(sampler, "sampler", None))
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

    def _deal(self, batches: list[list[int]], drops_short: bool) -> Iterator[_Share]:
        """With `drops_short`, ranks never differ in size under stock, and so they must not in any round here."""
        rank = self._group.rank
        size = self._group.size
        place = 0
        for first in range(0, len(batches), size):
            dealt = batches[first : first + size]
            is_last = first + size >= len(batches)
            is_full = [len(batch) for batch in dealt] == [self._batch_size] * size
            is_uneven = not is_full and (is_last or drops_short)
            parts = [range(len(dealt))]
            if is_uneven and self._needs_copies:
                dealt, per_group = self._regrouped(dealt, list(chain(*dealt)))
                parts = list(self._rounds_of_one_size([len(batch) for batch in dealt], per_group))
            for part in parts:
                real_rows = sum(len(dealt[index]) for index in part) if len(part) < size else None
                own = part[rank % len(part)]
                if rank < len(part):
                    yield _Share(dealt[own], place + own, real_rows, is_uneven)
                else:
                    yield _Share(dealt[own] if self._needs_copies else [], None, real_rows, is_uneven)
            place += len(dealt)

    def _regrouped(self, batches: list[list[T]], keys: Sequence[object]) -> tuple[list[list[T]], int]:
        """Cut the batches anew if groups of equal rows span several, so that whole groups can fill any round.

        Also return the number of batches that make up a group. `keys` has a value for each row, to compare it by.
        """
        ranks = self._group.size
        group_rows = math.gcd(self._batch_size * ranks, *(len(list(run)) for _, run in groupby(keys)))
        if self._batch_size % group_rows == 0:
            return batches, 1
        per_group = math.gcd(group_rows, ranks)
        rows = list(chain(*batches))
        step = group_rows // per_group
        return [rows[start : start + step] for start in range(0, len(rows), step)], per_group

    def _rounds_of_one_size(self, sizes: list[int], per_group: int) -> Iterator[range]:
        """Yield the numbers of each round's batches. The other ranks of a round copy them in rotation.

        A mean over all ranks is right only if each batch is copied equally often. That takes more rounds, so it is
        arranged only for groups, and for a trainer that may log such a mean.
        """
        ranks = self._group.size
        start = 0
        counts = list(range(per_group, ranks + 1, per_group))
        if per_group > 1 or models.overrides(self._trainer, "log"):
            counts = [each for each in counts if ranks % each == 0]
        for _, run in groupby(sizes):
            end = start + len(list(run))
            while start < end:
                taken = max(each for each in counts if start + each <= end)
                yield range(start, start + taken)
                start += taken

    def _pad_as_stock(self, batches: list[list[int]]) -> None:
        """Find this rank's batch in stock's last round, which is filled up with the first rows."""
        size = self._batch_size
        ranks = self._group.size
        last = list(chain(*batches[(len(batches) - 1) // ranks * ranks :]))
        if 0 < len(last) < size * ranks:
            padded = chain(last, cycle(chain(*batches[:ranks])))
            self._padded_indices = list(islice(padded, self._group.rank * size, (self._group.rank + 1) * size))
            self.padded = RankRound(None, None, len(last), is_last=True)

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
        if self._rounds is not None:
            return sum(bool(share.indices) for share in self._rounds)
        return self.reader.length()

    def __iter__(self) -> Iterator[RankRound]:
        read = self.reader.open()
        group = self._group
        if self._rounds is not None:
            for number, share in enumerate(self._rounds, 1):
                batch = reading.measured([next(read)], self._meter)[0] if share.indices else None
                yield RankRound(batch, share.place, share.real_rows, number == len(self._rounds), share.is_uneven)
            if self.padded:
                self.padded.batch = reading.measured([next(read)], self._meter)[0]
            next(read, None)  # a loader with no batch for this rank must still draw its seed
            self._workers.note(self.reader)
        elif self.ranks_run_freely:
            for number, each in enumerate(read):
                batch = reading.measured([each], self._meter)[0]
                yield RankRound(batch, number * group.size + group.rank, is_uneven=batch.rows < self._batch_size)
        else:
            yield from self._agreed_rounds(read)

    def _agreed_rounds(self, read: Iterator[reading.Collated]) -> Iterator[RankRound]:
        """Nobody knows in advance how a stream or the user's own loader ends, so ranks compare each round."""
        group = self._group
        first = 0
        while True:
            taken = []
            for each in islice(read, self.reader.batches_per_pass):
                taken.append(each)
                self._job.progress()
            own = next(iter(self.reader.deal(reading.measured(taken, self._meter))), None)
            may_gather = TrainerSession.of(self._trainer).runs_collectives is not False
            answers = group.all_gather_object("evaluation", (own.rows if own else 0, may_gather))
            sizes = [rows for rows, _ in answers]
            if not any(sizes):
                return
            # The user's own loader may differ in size in every round. That matters only if batches run collectives.
            sizes_matter = not self._is_own or any(may_gather for _, may_gather in answers)
            is_short = max(sizes) < self._batch_size
            sizes = [size if sizes_matter else bool(size) for size in sizes]
            if not self._needs_copies or len(set(sizes)) == 1:
                yield RankRound(own, first + group.rank if own else None, is_uneven=is_short)
            elif self._is_own:
                yield from self._borrowed_rounds(own, first + group.rank, sizes, sizes_matter)
            else:
                batches, per_group = self._gathered(own)
                yield from self._copied_rounds(batches, per_group, first)
                first += len(batches) // group.size * group.size
            first += group.size

    def _borrowed_rounds(
        self, own: MicroBatch | None, place: int, sizes: list[int], matter: bool
    ) -> Iterator[RankRound]:
        """Each batch of the user's own loader stays on its rank. `matter` is false if `sizes` only says who has one."""
        for size in sorted(set(sizes) - {0}, reverse=True):
            holders = [rank for rank, each in enumerate(sizes) if each == size]
            borrowed = reading.borrow(self._group, own, holders[0])
            comes_first = len(holders) in (1, holders[-1] + 1)  # the real rows, or else a copy of them
            real_rows = size * len(holders) if matter and comes_first else None
            if self._group.rank in holders:
                yield RankRound(own, place, real_rows, is_uneven=True)
            else:
                yield RankRound(borrowed, None, real_rows, is_uneven=True)

    def _gathered(self, own: MicroBatch | None) -> tuple[list[MicroBatch], int]:
        """Collective: return all ranks' batches of an uneven round of a stream, and how many make up a group."""
        rows = own.data if own and isinstance(own.data, list) and len(own.data) == own.rows else []
        keys = [pickle.dumps(row) for row in rows if isinstance(row, Mapping)]
        answers = self._group.all_gather_object("the last batches", (vars(own) if own else None, keys))
        batches = [MicroBatch(**fields) for fields, _ in answers if fields]
        keys = [key for _, own_keys in answers for key in own_keys]
        if len(keys) != sum(batch.rows for batch in batches):  # the collator has merged the rows
            return batches, 1
        pieces, per_group = self._regrouped([fields["data"] for fields, _ in answers if fields], keys)
        return [self._meter.measure(piece, len(piece)) for piece in pieces], per_group

    def _copied_rounds(self, batches: list[MicroBatch], per_group: int, first: int) -> Iterator[RankRound]:
        rank = self._group.rank
        for part in self._rounds_of_one_size([batch.rows for batch in batches], per_group):
            own = part[rank % len(part)]
            real_rows = len(part) * batches[own].rows
            yield RankRound(batches[own], first + own if rank < len(part) else None, real_rows, is_uneven=True)


def _may_sort_by_length(trainer: Trainer) -> bool:
    """Rows of like length need less padding. Generation pays for that at every token, and training again and again."""
    args = trainer.args
    model = models.base_model(trainer)
    collator = trainer.data_collator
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
