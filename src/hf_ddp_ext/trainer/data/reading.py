"""Reading one rank's batches from a loader, and learning on the way what the collated batch no longer shows."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.monitor.signals import OutliveSigterm
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data import batches
from hf_ddp_ext.trainer.data.random_state import RandomState


@dataclass
class _Examples:
    """Holds examples where pinning and moving to a device do not look."""

    items: Sequence[object]


class Collated(NamedTuple):
    """A batch as it leaves the collator."""

    data: object
    rows: int | None = None
    examples: _Examples | None = None
    is_random: bool = False
    """A worker drew random numbers for it."""
    worker: tuple[int, RandomState] | None = None
    """The persistent worker that made it, and that worker's random state afterwards."""

    def to(self, *args: object, **kwargs: object) -> "Collated":
        """Stay on the host, where counting labels costs no read from the device. It is moved when it is used."""
        return self


@dataclass
class _CountingCollator:
    """Runs the user's collator, in a worker or not, and notes how many examples it was given."""

    collate: batches.Collator
    is_batched: bool
    keeps_examples: bool
    is_persistent: bool
    last_state: RandomState | None = None

    def __call__(self, examples: list[object]) -> Collated:
        rows = len(examples) if self.is_batched and isinstance(examples, list) else None
        kept = batches.copies(examples) if rows and self.keeps_examples else None
        data = self.collate(examples)
        is_random = False
        worker = None
        if info := get_worker_info():
            before, self.last_state = self.last_state, RandomState.capture()
            is_random = before is not None and before != self.last_state
            worker = (info.id, self.last_state) if self.is_persistent else None
        needed = kept is not None and not batches.has_one_row_each(data, len(kept))
        return Collated(data, rows, _Examples(kept or []) if needed else None, is_random, worker)


@dataclass
class _ResumeWorkers:
    """A `worker_init_fn` that runs the user's, and then gives each worker the random state that it had."""

    initialize: Callable[[int], None] | None
    states: dict[int, RandomState]

    def __call__(self, worker: int) -> None:
        if self.initialize:
            self.initialize(worker)
        if worker in self.states:
            self.states[worker].restore()


class _Order:
    """A loader's sampler. It can skip batches without loading them, and draws with rank 0's random numbers."""

    def __init__(self, sampler: Iterable[object], group: Group | None) -> None:
        self._sampler = sampler
        self._group = group
        self.skip = 0

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[object]:
        skip, self.skip = self.skip, 0
        yield from islice(self._as_on_rank_zero(self._group) if self._group else self._sampler, skip, None)

    def _as_on_rank_zero(self, group: Group) -> Iterator[object]:
        """Ranks that cut one order into parts must draw the same one, whatever else has used their generators."""
        own = RandomState.capture()
        states = group.all_gather_object("the order of the data", own.digest())
        if len(set(states)) == 1:
            yield from self._sampler
            return
        shared = group.broadcast_object("the order of the data", own)
        indices: Iterator[object] | None = None
        while True:
            with RandomState.preserved():
                shared.restore()
                indices = iter(self._sampler) if indices is None else indices
                batch = next(indices, None)
                shared = RandomState.capture()
            if batch is None:
                return
            yield batch


class Reader:
    """Reads a loader. One of torch's or accelerate's is read through a copy, and any other just as it is."""

    def __init__(
        self,
        loader: Loader,
        group: Group,
        *,
        dispatched: bool = False,
        prefetch: int = 0,
        shares_order: bool = False,
        keeps_examples: bool = False,
    ) -> None:
        self.loader = loader
        self.dispatched = dispatched
        self._group = group
        self._prefetch = prefetch
        self.collate: batches.Collator = getattr(loader, "collate_fn", None) or list
        self.batches_per_pass = group.size if dispatched else 1
        """How many batches this rank reads for each that it trains on."""
        self.workers = 0
        self._opened_before = False
        self._own = loader
        self._order: _Order | None = None
        self._persistent: DataLoader[object] | None = None
        self._iterators: weakref.WeakSet[Iterator[object]] = weakref.WeakSet()
        self._pass: Generator[Collated, None, None] | None = None
        """The latest. Holding it keeps an exception from leaving its workers to torch before `close` is called."""
        self.worker_states: dict[int, RandomState] = {}
        """Each persistent worker's random state after the last batch that has been read from it."""
        if copied := loaders.private_copy(loader):
            self._own, inner = copied
            self._iterators = inner.iterators
            is_batched = inner.batch_sampler is not None
            inner.collate_fn = _CountingCollator(inner.collate_fn, is_batched, keeps_examples, inner.persistent_workers)
            self.workers = inner.num_workers
            self._persistent = inner if inner.persistent_workers else None
            if self.workers:
                inner.worker_init_fn = OutliveSigterm(inner.worker_init_fn)
            if not isinstance(inner.dataset, IterableDataset):
                loaders.replace_index_sampler(inner, lambda sampler: self._ordered(sampler, shares_order))

    def _ordered(self, sampler: Iterable[object], shared: bool) -> _Order:
        self._order = _Order(sampler, self._group if shared and self._group.size > 1 else None)
        return self._order

    @property
    def is_persistent(self) -> bool:
        return self._persistent is not None

    @property
    def can_skip(self) -> bool:
        return self._order is not None

    def length(self) -> int | None:
        """Return the number of this rank's batches, by the loader's own account."""
        with suppress(TypeError, AttributeError, NotImplementedError):
            own = range(self._group.rank if self.dispatched else 0, len(self.loader), self.batches_per_pass)
            return len(own)
        return None

    def set_epoch(self, epoch: int) -> None:
        if self._own is not self.loader and hasattr(self._own, "set_epoch"):
            self._own.set_epoch(epoch)

    def resume_workers(self, states: dict[int, RandomState]) -> None:
        """Let persistent workers that have not started yet go on from these random states."""
        if self._persistent is not None:
            self.worker_states = dict(states)
            self._persistent.worker_init_fn = _ResumeWorkers(self._persistent.worker_init_fn, dict(states))

    def start_workers(self) -> None:
        """Start persistent workers, which an unbroken run would have started in its first epoch."""
        if self._persistent is not None and not (self.dispatched and self._group.rank):
            iter(self._persistent)

    def open(self, skip: int = 0) -> Iterator[Collated]:
        """Begin a pass over the data. `skip` batches are left out without being loaded, which needs `can_skip`."""
        if self.dispatched and self._group.rank:
            if self._persistent is None or not self._opened_before:
                torch.empty((), dtype=torch.int64).random_()  # the seed that opening a loader draws, as in stock
            self._opened_before = True
            return iter(())
        if self._order is not None:
            self._order.skip = skip
        self._pass = _prefetched(map(self._receive, self._own), self._prefetch * self.batches_per_pass)
        return self._pass

    @property
    def worker_holder(self) -> DataLoader[object] | None:
        """The loader in which persistent workers stay between two passes, if there are any."""
        return loaders.with_persistent_workers(self._own)

    def close(self) -> None:
        """End a pass that was left half read, and its workers. Persistent workers stay."""
        if not self.is_persistent:
            for iterator in list(self._iterators):
                loaders.stop_workers(iterator)
        if self._pass is not None:  # this lets go of the iterator of a loader that is read just as it is
            self._pass.close()

    def _receive(self, batch: object) -> Collated:
        if not isinstance(batch, Collated):
            return Collated(batch)
        self.worker_states.update([batch.worker] if batch.worker else [])
        return batch

    def deal(self, read: list[batches.MicroBatch]) -> list[batches.MicroBatch]:
        """Return this rank's part of what was read. It is collective if rank 0 reads for all."""
        group = self._group
        if not self.dispatched:
            return read
        fields = [None if index % group.size == 0 else vars(batch) for index, batch in enumerate(read)]
        dealt = group.broadcast_object("rank 0's batches", fields)[group.rank :: group.size]
        return [batches.MicroBatch(**each) for each in dealt if each] if group.rank else read[:: group.size]


def _prefetched(read: Iterator[Collated], count: int) -> Generator[Collated, None, None]:
    """Stay `count` batches ahead, as accelerate does. That decides which random numbers the data gets."""
    ready = deque(islice(read, count))
    for batch in read:
        ready.append(batch)
        yield ready.popleft()
    yield from ready


def measured(read: Iterable[Collated], meter: batches.BatchMeter) -> list[batches.MicroBatch]:
    return [meter.measure(each.data, each.rows, each.examples.items if each.examples else None) for each in read]


def borrow(group: Group, batch: batches.MicroBatch | None, source: int) -> batches.MicroBatch:
    """Collective: return one rank's batch, for the others to run as a stand-in."""
    fields = group.broadcast_object("a stand-in batch", vars(batch) if batch else {}, source)
    return batches.MicroBatch(**fields | {"data": copy.copy(fields["data"])})


class _Rows(IterableDataset[object]):
    """The rows of a Ray Data shard."""

    def __init__(self, shard: Loader) -> None:
        self._shard = shard

    def __iter__(self) -> Iterator[object]:
        return iter(self._shard.iter_rows())


def ray_shard(loader: Loader, batch_size: int) -> Loader:
    """Return a loader for a Ray Data shard, given as it is or as its batches. Return None for any other data."""
    dataset = loaders.dataset_of(loader)
    if not type(dataset).__module__.startswith("ray.data"):
        return None
    if hasattr(dataset, "iter_rows"):
        return DataLoader(_Rows(dataset), batch_size, collate_fn=loader.collate_fn)
    return dataset


def stream_reader(loader: Loader, group: Group, *, keep_last: bool, keeps_examples: bool, first: int = 0) -> Reader:
    """Read data that accelerate would dispatch or stride, in whole batches and from example `first` on."""
    dispatched = loaders.sharing(loader) is loaders.Sharing.DISPATCHED
    plain = loaders.whole(loader, group.size, keep_last)
    if first or not dispatched:
        rank, ranks = (0, 1) if dispatched else (group.rank, group.size)
        shard = loaders.StreamShard(plain.dataset, plain.batch_size or 1, rank, ranks, first)
        plain = loaders.rebuild(plain, shard, batch_size=plain.batch_size, drop_last=plain.drop_last)
    return Reader(plain, group, dispatched=dispatched, prefetch=1, keeps_examples=keeps_examples)


def end_workers(reader: Reader, trial_cleanup: ExitStack | None, is_read_again: bool = False) -> None:
    """End a reader's workers. Left to the garbage collector, they outlive their trial, and then take seconds each.

    As in stock, persistent workers stay if they may be needed: those of a reader that `is_read_again`, and those in
    the user's own loader object. Inside a trial, they end with it.
    """
    reader.close()
    holder = reader.worker_holder
    if holder is None:
        return
    if reader.is_persistent and not is_read_again:
        loaders.stop_persistent_workers(holder)
    elif trial_cleanup is not None:
        trial_cleanup.callback(loaders.stop_persistent_workers, holder)
