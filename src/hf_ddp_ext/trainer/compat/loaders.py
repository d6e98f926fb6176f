"""Seeing through the loaders that accelerate prepares, and building them again without their padding."""

import copy
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice, zip_longest
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from accelerate.state import GradientState
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from hf_ddp_ext.patching import Patcher

# Trainer takes anything iterable for a loader, a data set or a sampler, and looks for attributes as it goes.
Loader = Any
_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order"),
)
WORKERS_PATIENCE_S = 5.0
_GIVEN = "hf_ddp_ext_dataset"
_TRUSTED_SAMPLERS = ("hf_ddp_ext.", "torch.", "accelerate.", "transformers.")


class Sharing(Enum):
    """How a loader's data reaches the ranks."""

    OWN = auto()
    """Each rank's loader yields that rank's batches."""
    SPLIT = auto()
    """accelerate splits an indexed data set, and repeats rows to make the parts even."""
    DISPATCHED = auto()
    """Rank 0 reads for all."""
    STRIDED = auto()
    """Each rank reads the whole stream and keeps its share."""


def sharing(loader: Loader) -> Sharing:
    if type(loader) is DataLoaderDispatcher:
        return Sharing.DISPATCHED
    if type(loader) is DataLoaderShard:
        if isinstance(loader.dataset, IterableDatasetShard):
            return Sharing.STRIDED
        if not isinstance(loader.dataset, IterableDataset):
            return Sharing.SPLIT
    return Sharing.OWN


def is_prepared(loader: Loader) -> bool:
    return type(loader) in (DataLoaderShard, DataLoaderDispatcher)


def dataset_of(loader: Loader) -> Loader:
    """Return the whole data set, as it was given."""
    dataset = getattr(loader, _GIVEN, None)
    dataset = getattr(loader, "dataset", None) if dataset is None else dataset
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


def prepare(original: Callable[..., Loader], loader: Loader, *args: object, **kwargs: object) -> Loader:
    """With dispatch_batches=False, accelerate swaps a datasets stream for a shard of it and keeps no trace."""
    prepared = original(loader, *args, **kwargs)
    if not hasattr(prepared, _GIVEN):
        setattr(prepared, _GIVEN, dataset_of(loader))
    return prepared


def is_sharded_stream(loader: Loader) -> bool:
    return sharing(loader) is Sharing.OWN and dataset_of(loader) is not getattr(loader, "dataset", None)


def is_split_by_node(dataset: object) -> bool:
    """Tell whether this is a stream from datasets.distributed.split_dataset_by_node."""
    return isinstance(dataset, IterableDataset) and getattr(dataset, "_distributed", None) is not None


def ranks_split_over(dataset: Loader) -> int | None:
    """Return the world size that `split_dataset_by_node` was given, if the data set came from there."""
    return int(dataset._distributed.world_size) if is_split_by_node(dataset) else None


def has_transform(dataset: object) -> bool:
    """Tell whether a data set of `datasets` computes its rows when they are read."""
    return getattr(dataset, "_format_type", None) == "custom"


def rows_of_table(dataset: Loader) -> tuple[Any, NDArray[np.int64]] | None:
    """Return the Arrow table of a data set of `datasets`, and the sorted numbers of the rows that it uses."""
    if not type(dataset).__module__.startswith("datasets."):
        return None
    chosen = dataset._indices
    rows = np.arange(len(dataset)) if chosen is None else np.sort(chosen.column(0).to_numpy().astype(np.int64))
    return dataset.data.table, rows


def batch_sampler_of(loader: Loader) -> Loader:
    """Return the sampler of all ranks' batches."""
    sampler = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler


def shares_one_order(loader: Loader) -> bool:
    """Tell whether each rank cuts its batches from an order that it draws by itself."""
    shards = [each for each in (loader.sampler, loader.batch_sampler) if isinstance(each, BatchSamplerShard)]
    return any(shard.num_processes > 1 for shard in shards)


def batch_size_of(loader: Loader, ranks: int) -> int | None:
    """Return the size of one rank's batches, if the loader has one."""
    if not isinstance(loader, DataLoader):
        return None
    if isinstance(loader.dataset, IterableDataset):
        size = loader.batch_size
        is_global = getattr(loader, "split_batches", False) is True
    else:
        size = getattr(batch_sampler_of(loader), "batch_size", None)
        is_global = any(getattr(each, "split_batches", False) for each in (loader, loader.batch_sampler))
    return size and size // (ranks if is_global else 1)


def rebuild(loader: Loader, dataset: Loader = None, **changes: Any) -> DataLoader[object]:
    """Return a plain loader with this one's collator and workers."""
    options = {name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)}
    if "batch_sampler" in changes and isinstance(loader.sampler, BatchSampler):
        changes |= {"sampler": changes.pop("batch_sampler"), "batch_size": loader.batch_size}
    return DataLoader(dataset_of(loader) if dataset is None else dataset, **(options | changes))


def whole(loader: Loader, ranks: int, keep_last: bool = False) -> DataLoader[object]:
    """Return the loader as it was before accelerate shared it out, with batches of one rank's size."""
    size = batch_size_of(loader, ranks)
    if isinstance(dataset_of(loader), IterableDataset):
        return rebuild(loader, batch_size=size, drop_last=loader.drop_last and not keep_last)
    sampler = batch_sampler_of(loader)
    if type(sampler) is BatchSampler and size:
        sampler = BatchSampler(sampler.sampler, size, sampler.drop_last and not keep_last)
    elif keep_last:
        sampler = _keeping_last(sampler)
    return rebuild(loader, batch_sampler=sampler)


def _keeping_last(sampler: Loader) -> Loader:
    """Return a copy of a subclass of BatchSampler that drops no short batch, nor do the samplers that it combines."""
    if not isinstance(sampler, BatchSampler) or not vars(sampler).get("drop_last"):
        return sampler
    own = copy.copy(sampler)
    own.drop_last = False
    for name, value in vars(sampler).items():
        if isinstance(value, list) and value and isinstance(value[0], BatchSampler):
            setattr(own, name, [_keeping_last(each) for each in value])
    return own


def pads_last_round(loader: Loader) -> bool:
    """Tell whether accelerate fills the last batches of this loader with the first rows."""
    shards = [each for each in (loader.sampler, loader.batch_sampler) if isinstance(each, BatchSamplerShard)]
    return any(shard.batch_size and shard.even_batches and not shard.drop_last for shard in shards)


def drops_short_batches(loader: Loader) -> bool:
    """Tell whether stock would leave out each short batch of this loader, and a last round that is not full."""
    sampler = batch_sampler_of(loader) if sharing(loader) is Sharing.SPLIT else None
    return bool(getattr(sampler, "batch_size", None) and getattr(sampler, "drop_last", False))


class PrivateLoader(DataLoader[object]):
    """A copy of a loader that knows its iterators, which accelerate keeps where nobody could stop their workers."""

    iterators: "weakref.WeakSet[Iterator[object]]"

    def _get_iterator(self) -> Any:
        iterator = super()._get_iterator()
        self.iterators.add(iterator)
        return iterator


def stop_workers(iterator: Any) -> None:
    """End the workers of a loader's iterator, if it has any. All together get the time that torch gives to each."""
    if not hasattr(iterator, "_shutdown_workers"):
        return
    workers: list[BaseProcess] = getattr(iterator, "_workers", [])
    deadline = time.monotonic() + WORKERS_PATIENCE_S
    with Patcher() as patcher:
        for worker in workers:
            patcher.apply(worker, "join", partial(_join_by, deadline))
            patcher.apply(worker, "terminate", partial(_kill, worker))
        iterator._shutdown_workers()
    for worker in workers:
        worker.join(WORKERS_PATIENCE_S)


def _join_by(deadline: float, original: Callable[[float], None], timeout: float | None = None) -> None:
    original(max(0, deadline - time.monotonic()))


def _kill(worker: BaseProcess, original: object) -> None:
    worker.kill()


def with_persistent_workers(loader: Loader) -> DataLoader[object] | None:
    """Return the torch loader, this one or the one inside it, that holds workers between two passes."""
    inner = getattr(loader, "base_dataloader", loader)
    return inner if isinstance(inner, DataLoader) and inner.persistent_workers else None


def stop_persistent_workers(loader: DataLoader[object]) -> None:
    """The loader starts new ones if it is read again."""
    stop_workers(loader._iterator)
    loader._iterator = None


def private_copy(loader: Loader) -> tuple[Loader, PrivateLoader] | None:
    """Copy a loader of a known class, so that the user's stays as it is. Also return the torch loader inside."""
    inner = vars(loader).get("base_dataloader") if type(loader) is DataLoaderShard else loader
    if type(inner) is not DataLoader:
        return None
    own = object.__new__(PrivateLoader)
    vars(own).update(vars(inner), _iterator=None, iterators=weakref.WeakSet())
    if inner is loader:
        return own, own
    outer = object.__new__(DataLoaderShard)
    vars(outer).update(vars(loader), base_dataloader=own)
    return outer, own


def replace_index_sampler(loader: DataLoader[object], wrap: Callable[[Iterable[object]], Iterable[object]]) -> None:
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(loader)[name] = wrap(getattr(loader, name))  # DataLoader refuses to set it in the usual way


def length_is_exact(loader: Loader) -> bool:
    """Tell whether the data is indexed and has stock samplers. Any other length is taken as an estimate."""
    if type(loader) not in (DataLoader, DataLoaderShard) or isinstance(loader.dataset, IterableDataset):
        return False
    batches = batch_sampler_of(loader)
    batches = batches.batches if isinstance(batches, MergedShards) else batches
    parts = [part for part in (batches, getattr(batches, "sampler", loader.sampler)) if part is not None]
    return all(type(part).__module__.startswith(_TRUSTED_SAMPLERS) for part in parts)


def sampler_of(loader: Loader) -> Loader:
    """Return the sampler that orders single examples, if there is one."""
    return getattr(batch_sampler_of(loader), "sampler", None) if isinstance(loader, DataLoader) else None


def set_epoch(loader: Loader, epoch: int) -> None:
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def generators_of(loader: Loader) -> list[torch.Generator]:
    """Return the generators that the loader's order depends on, unless it seeds them anew for each epoch."""
    batches = getattr(loader, "batch_sampler", None)
    holders = (loader, getattr(loader, "sampler", None), getattr(batches, "sampler", None), sampler_of(loader), batches)
    found = [getattr(holder, "generator", None) for holder in holders if not hasattr(holder, "initial_seed")]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def without_repeats(loader: Loader) -> Loader:
    """Return a user's loader, less the rows that its DistributedSampler repeats to make the ranks even."""
    sampler = getattr(loader, "sampler", None)
    if type(loader) is not DataLoader or type(sampler) is not DistributedSampler or sampler.drop_last:
        return loader
    trimmed = _Trimmed(sampler, len(range(sampler.rank, len(loader.dataset), sampler.num_replicas)))  # type: ignore[arg-type]
    if len(trimmed) == len(sampler):
        return loader
    return rebuild(loader, sampler=trimmed, batch_size=loader.batch_size, drop_last=loader.drop_last)


@dataclass
class _Trimmed:
    """The first `length` indices of a sampler."""

    sampler: Iterable[int]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return islice(self.sampler, self.length)


class StreamShard(IterableDataset[object]):
    """One rank's share of a stream that every rank reads, from example `first` on. Unlike stock's, it adds none."""

    def __init__(self, dataset: Loader, size: int, rank: int, ranks: int, first: int = 0) -> None:
        self.dataset = dataset
        self._size = size
        self._rank = rank
        self._ranks = ranks
        self._first = first

    def __len__(self) -> int:
        rounds, rest = divmod(len(self.dataset) - self._first, self._size * self._ranks)
        return rounds * self._size + min(self._size, max(0, rest - self._rank * self._size))

    def __iter__(self) -> Iterator[object]:
        examples = islice(self.dataset, self._first, None)
        while dealt := list(islice(examples, self._size * self._ranks)):
            yield from dealt[self._rank * self._size :][: self._size]


def seed_stream(loader: Loader, epoch: int) -> None:
    """Seed a stream's own generator by the epoch, as accelerate does, so that all ranks read it in one order."""
    dataset = dataset_of(loader)
    if not hasattr(dataset, "set_epoch") and isinstance(getattr(dataset, "generator", None), torch.Generator):
        dataset.generator.manual_seed(epoch)


class _Listed(list[list[int]]):
    """One epoch's batches, with the attributes of the batch sampler that they came from."""

    def __init__(self, batches: Sequence[Sequence[int]], like: object) -> None:
        super().__init__(map(list, batches))
        self.batch_size = getattr(like, "batch_size", None)
        self.drop_last = getattr(like, "drop_last", False)


@dataclass
class MergedShards:
    """One rank's batches when it stands in for `factor` ranks of a larger job, with that job's padding."""

    batches: Loader
    rank: int
    ranks: int
    factor: int
    even_batches: bool

    def _shards(self, source: Callable[[], object]) -> list[BatchSamplerShard]:
        count = self.ranks * self.factor
        return [
            BatchSamplerShard(source(), count, index, even_batches=self.even_batches)
            for index in range(self.rank, count, self.ranks)
        ]

    def __len__(self) -> int:
        return sum(map(len, self._shards(lambda: self.batches)))

    def __iter__(self) -> Iterator[list[int]]:
        epoch = list(self.batches)
        for dealt in zip_longest(*self._shards(lambda: _Listed(epoch, self.batches))):
            yield from (batch for batch in dealt if batch is not None)


@dataclass(eq=False)
class GatherState:
    """What `accelerator.gather_for_metrics` reads: at the end of a loader it keeps only `remainder` rows."""

    end_of_dataloader: bool = False
    remainder: int = -1

    @contextmanager
    def active(self) -> Iterator[None]:
        GradientState()._add_dataloader(self)
        try:
            yield
        finally:
            GradientState()._remove_dataloader(self)
