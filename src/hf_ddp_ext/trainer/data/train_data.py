"""One rank's training data: whatever loader Trainer or the user made, read epoch by epoch, and resumed."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.checkpoint.resume_state import Layout, ResumeState
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Loader, Sharing
from hf_ddp_ext.trainer.data import reading
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.data.reading import Collated, Reader
from hf_ddp_ext.trainer.session import TrainerSession

# A loader that ends this few batches after its len() has miscounted. One that goes on uses len() to end its epochs.
MOST_MISCOUNTED = 16


def is_presharded(trainer: Trainer) -> bool:
    dataset = trainer.train_dataset
    named = getattr(trainer.args, "ddp_presharded_data", False)
    return bool(named) or loaders.is_split_by_node(dataset) or is_ray_shard(dataset)


def is_ray_shard(dataset: object) -> bool:
    return type(dataset).__module__.startswith("ray.data")


class TrainData:
    """Reads this rank's batches. `merge` is the number of ranks of a larger job whose batches it takes in turn.

    The loader's workers end when `lifetime` closes.
    """

    def __init__(self, trainer: Trainer, job: Job, prepared: Loader, merge: int | None, lifetime: ExitStack) -> None:
        self._lifetime = lifetime
        self._trainer = trainer
        self._job = job
        self.prepared = prepared
        self._merge = merge
        group = job.group
        args = trainer.args
        self._presharded = is_presharded(trainer)
        if getattr(args, "train_sampling_strategy", None) == "batch_rebalance" and (merge or self._presharded):
            raise ValueError(
                'train_sampling_strategy="batch_rebalance" shares out the data by itself, so it cannot be used with '
                'presharded data or ranks_per_trial. Use "group_by_length".'
            )
        self.sharing = Sharing.OWN if self._presharded else loaders.sharing(prepared)
        self._sampler = loaders.sampler_of(prepared)
        if self.sharing is Sharing.SPLIT and hasattr(self._sampler, "initial_seed"):
            # Ranks may be seeded differently on purpose, but must cut one and the same order into parts.
            self._sampler.initial_seed = group.broadcast_object("the order of the data", self._sampler.initial_seed)
        self.reader = self._reader_for(prepared)
        trial = TrainerSession.of(trainer).trial
        self._trial_cleanup = trial.cleanup if trial else None
        lifetime.callback(reading.end_workers, self.reader, self._trial_cleanup)
        self.length = self.reader.length()
        self.moves_to_device = loaders.is_prepared(prepared)
        self.is_exact = prepared == [] or (loaders.length_is_exact(self.reader.loader) and not self.reader.dispatched)
        size = loaders.batch_size_of(prepared, group.size) or internals.train_batch_size(trainer)
        self.layout = Layout(group.size, size, args.gradient_accumulation_steps)

        self._batches: Iterator[Collated] = iter(())
        self._generators = loaders.generators_of(self.reader.loader)
        self._opened_with: list[RandomState] = []
        self._before_last_read: RandomState | None = None
        self._is_random = False
        self._reads = 0
        self.length_group = self._sampler.batch_size if type(self._sampler) is LengthGroupedSampler else None
        self._drawn_by = self.length_group

    def _reader_for(self, loader: Loader) -> Reader:
        trainer = self._trainer
        group = self._job.group
        sharing = loaders.sharing(loader)
        keeps = bool(trainer.args.auto_find_batch_size)
        shares_order = False
        if (shard := reading.ray_shard(loader, trainer.args.train_batch_size)) is not None:
            loader = shard
        elif self._presharded and loaders.is_prepared(loader):
            loader = loaders.whole(loader, group.size)
        elif sharing in (Sharing.DISPATCHED, Sharing.STRIDED):
            return reading.stream_reader(loader, group, keep_last=False, keeps_examples=keeps)
        elif sharing is Sharing.SPLIT:
            shares_order = loaders.shares_one_order(loader) and not hasattr(self._sampler, "initial_seed")
            if self._merge is not None:
                batches = loaders.batch_sampler_of(loader)
                even = trainer.accelerator.even_batches
                merged = loaders.MergedShards(batches, group.rank, group.size, self._merge, even)
                loader = loaders.rebuild(loader, batch_sampler=merged)
        else:
            loader = loaders.without_repeats(loader)
        return Reader(loader, group, shares_order=shares_order, keeps_examples=keeps)

    def open(self, epoch: int, skip: int = 0, reader: Reader | None = None) -> None:
        """Begin an epoch, without loading its first `skip` batches."""
        loaders.set_epoch(self.prepared, epoch)
        if self.sharing is Sharing.STRIDED:
            loaders.seed_stream(self.prepared, epoch)
        earlier = self._opened_with if self.reader.is_persistent else []
        self._opened_with = [*earlier, RandomState.capture(self._generators)]
        self._reads = 0
        self._drawn_by = self.length_group
        if reader is not None:
            self._lifetime.callback(reading.end_workers, reader, self._trial_cleanup)
        source = reader or self.reader
        source.set_epoch(epoch)
        self._batches = source.open(skip)
        if reader is None and self.length is not None:
            stated = len(source.loader) - skip
            # Asking for more than there is could move a sampler's generator, which stock does not do.
            self._batches = islice(self._batches, max(0, stated)) if self.is_exact else _bounded(self._batches, stated)

    def read(self, passes: int) -> list[Collated]:
        """Read the batches of up to `passes` forward passes."""
        read: list[Collated] = []
        for _ in range(passes):
            before = RandomState.capture()
            if not (batches := list(islice(self._batches, self.reader.batches_per_pass))):
                break
            self._reads += 1
            # The first read also draws the order, which is no sign of random augmentation.
            self._is_random |= any(each.is_random for each in batches)
            self._is_random |= self._reads > 1 and before != RandomState.capture()
            self._before_last_read = before
            read += batches
            self._job.progress()
        return read

    def has_more(self) -> bool:
        with RandomState.preserved():
            following = list(islice(self._batches, 1))
        self._batches = chain(following, self._batches)
        return bool(following)

    # Resuming.

    def state_dict(self, epoch: int, epoch_is_over: bool) -> dict[str, Any]:
        """Collective: return what `replay` will need. All ranks must replay alike, since that may be collective."""
        state: dict[str, Any] = {"layout": self.layout, "length_group": self._drawn_by}
        state["random"] = RandomState.capture(self._generators) if epoch_is_over else self._opened_with[-1]
        # Randomness shows only from each reader's second batch on, and a stream's shuffling from its second epoch on.
        is_too_early = 0 < self._reads <= 2 * max(1, self.reader.workers)
        is_too_early |= self.reader.is_persistent and not self.reader.can_skip and epoch == 0
        if self._job.group.any("a checkpoint", [self._is_random or is_too_early])[0]:
            state["before_last_read"] = self._before_last_read or self._opened_with[-1]
            if self.reader.is_persistent:
                state["earlier_epochs"] = self._opened_with if epoch_is_over else self._opened_with[:-1]
        return state

    def replay_earlier_epochs(self, state: ResumeState) -> None:
        """Bring the generators, and any persistent workers, to where they were when the epoch began."""
        for epoch, opened_with in enumerate(state.earlier_epochs):
            self._read_whole(epoch, opened_with)
        if state.layout and not state.earlier_epochs and (state.epoch or state.epoch_is_over):
            self.reader.start_workers()
        if state.random:
            state.random.restore(self._generators)

    def _read_whole(self, epoch: int, opened_with: RandomState) -> None:
        opened_with.restore(self._generators)
        self.open(epoch)
        while self.read(1):
            pass

    def replay(self, state: ResumeState) -> bool:
        """Open the epoch at the saved place. Return True if the random state must be loaded before the next read."""
        trainer = self._trainer
        reader = self.reader
        passes = state.steps_done * self.layout.accumulation
        if models.overrides(trainer, "get_resumed_dataloader") and self._merge is None:
            resumed = trainer.get_resumed_dataloader(self.prepared, passes)
            self.open(state.epoch, reader=self._reader_for(resumed))
            loaders.set_epoch(resumed, state.epoch)
            if loaders.sharing(resumed) in (Sharing.DISPATCHED, Sharing.STRIDED):
                self._discard(resumed.skip_batches)
            return False
        skipped = 0
        if reader.can_skip and not state.before_last_read:
            skipped = passes
        elif reader.can_skip and not reader.workers:
            skipped = max(0, passes - 2)
        elif reader.can_skip and self._job.group.rank == 0 and passes > 100:
            logger.info(f"Loading {passes} batches again, so that the workers go on with the same random numbers.")
        # A rank that had run out reads its last batch again, which moves its sampler's generator as it did then.
        skipped = min(skipped, max(0, (self.length or passes + 1) - 1))
        self.open(state.epoch, skipped)
        if not state.before_last_read:
            self._discard(passes - skipped)
            return False
        # Loaders read ahead, so the next batch was made with the random numbers from before the last step.
        self._discard(passes - skipped - 1)
        state.before_last_read.restore()
        self._discard(1)
        return True

    def _discard(self, passes: int) -> None:
        for _ in range(passes):
            if not self.read(1):
                break

    def can_deal_again(self) -> bool:
        """Tell whether all ranks take their batches from one order of examples that does not depend on the layout."""
        if self.sharing is Sharing.SPLIT:
            return type(loaders.batch_sampler_of(self.prepared)) is BatchSampler
        return self.sharing is not Sharing.OWN and self.reader.workers <= 1 and not self.reader.can_skip

    def rows_in_epoch(self) -> int | None:
        if self.sharing is Sharing.SPLIT:
            return len(self._sampler)
        return None if self.length is None else len(loaders.dataset_of(self.prepared))

    def deal_again(self, state: ResumeState) -> None:
        """Open the epoch with each of its remaining examples once, for a run that was saved with another layout."""
        group = self._job.group
        keeps = bool(self._trainer.args.auto_find_batch_size)
        if self.sharing is Sharing.SPLIT:
            rest = _Remaining(self._sampler, state.rows_done, state.length_group, self.layout, group.rank)
            loader = loaders.rebuild(self.prepared, batch_sampler=rest, persistent_workers=False)
            reader = Reader(loader, group, shares_order=True, keeps_examples=keeps)
        else:
            options = {"keep_last": False, "keeps_examples": keeps}
            reader = reading.stream_reader(self.prepared, group, first=state.rows_done, **options)
            reader.resume_workers(self.reader.worker_states)  # a stream may shuffle in its worker
        if self.reader.is_persistent and state.before_last_read and state.random:
            # The persistent workers go on with the next epoch, and must not have missed this one's random numbers.
            self._read_whole(state.epoch, state.random)
            self._opened_with.pop().restore(self._generators)
        self.open(state.epoch, reader=reader)
        self._drawn_by = state.length_group


@dataclass
class _Remaining:
    """One rank's batches of the examples that come after the first `rows_done` in an epoch's order."""

    sampler: Iterable[int]
    rows_done: int
    length_group: int | None
    layout: Layout
    rank: int

    def __iter__(self) -> Iterator[list[int]]:
        sampler = self.sampler
        if self.length_group and isinstance(sampler, LengthGroupedSampler):
            sampler = LengthGroupedSampler(self.length_group, lengths=sampler.lengths, generator=sampler.generator)
        batches = BatchSampler(islice(sampler, self.rows_done, None), self.layout.batch_size, drop_last=False)
        yield from islice(batches, self.rank, None, self.layout.ranks)


def _bounded(batches: Iterator[Collated], stated: int) -> Iterator[Collated]:
    yield from islice(batches, max(0, stated))
    with RandomState.preserved():
        extra = list(islice(batches, MOST_MISCOUNTED + 1))
    if len(extra) <= MOST_MISCOUNTED:
        yield from extra
    else:
        say_once("The training loader yields many more batches than its len(). As in stock, each epoch ends at len().")
