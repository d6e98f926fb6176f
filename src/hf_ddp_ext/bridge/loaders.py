"""Seeing through the loaders that accelerate prepares, and building them again without their padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, zip_longest
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from hf_ddp_ext.bridge.hooks import Hooks

_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers", "in_order"),
)
_GIVEN = "hf_ddp_ext_dataset"
_TRUSTED_SAMPLERS = (__name__, "torch.", "accelerate.", "transformers.")


class Sharing(Enum):
    OWN = auto()
    """Each rank's loader yields that rank's batches."""
    SPLIT = auto()
    """accelerate splits an indexed data set, and repeats rows to make the parts even."""
    DISPATCHED = auto()
    """Rank 0 reads for all."""
    STRIDED = auto()
    """Each rank reads the whole stream and keeps its turn."""


def sharing(loader: Any) -> Sharing:
    if isinstance(loader, DataLoaderDispatcher):
        return Sharing.DISPATCHED
    if isinstance(loader, DataLoaderShard):
        if isinstance(loader.dataset, IterableDatasetShard):
            return Sharing.STRIDED
        if not isinstance(loader.dataset, IterableDataset):
            return Sharing.SPLIT
    return Sharing.OWN


def dataset_of(loader: Any) -> Any:
    """The whole data set, as it was given."""
    dataset = getattr(loader, _GIVEN, None)
    dataset = getattr(loader, "dataset", None) if dataset is None else dataset
    return dataset.dataset if isinstance(dataset, IterableDatasetShard) else dataset


def remember_datasets(accelerator: Any, hooks: Hooks) -> None:
    """With dispatch_batches=False, accelerate swaps a datasets stream for a shard of it and keeps no trace."""

    def prepare(original: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(loader, *args, **kwargs)
        vars(prepared).setdefault(_GIVEN, dataset_of(loader))
        return prepared

    hooks.around(accelerator, "prepare_data_loader", prepare)


def is_sharded_stream(loader: Any) -> bool:
    return sharing(loader) is Sharing.OWN and dataset_of(loader) is not getattr(loader, "dataset", None)


def is_split_by_node(dataset: Any) -> bool:
    """A stream from datasets.distributed.split_dataset_by_node."""
    return isinstance(dataset, IterableDataset) and getattr(dataset, "_distributed", None) is not None


def batch_sampler_of(loader: Any) -> Any:
    """The sampler of all ranks' batches."""
    sampler = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    return sampler.batch_sampler if isinstance(sampler, BatchSamplerShard) else sampler


def splits_batches(loader: Any) -> bool:
    """Whether the loader's batch size is that of all ranks together."""
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None))
    return any(getattr(holder, "split_batches", False) is True for holder in holders)


def rebuild(loader: Any, **changes: Any) -> DataLoader[Any]:
    """A plain loader with this one's collator and workers."""
    options = {name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)}
    if "batch_sampler" in changes and isinstance(loader.sampler, BatchSampler):
        changes |= {"sampler": changes.pop("batch_sampler"), "batch_size": loader.batch_size}
    return DataLoader(dataset_of(loader), **(options | changes))


def whole(loader: Any, ranks: int, keep_last: bool = False) -> DataLoader[Any]:
    """The loader as it was before accelerate shared it out, with batches of one rank's size."""
    if not isinstance(dataset_of(loader), IterableDataset):
        sampler = batch_sampler_of(loader)
        if type(sampler) is BatchSampler:
            size = sampler.batch_size // (ranks if splits_batches(loader) else 1)
            sampler = BatchSampler(sampler.sampler, size, sampler.drop_last and not keep_last)
        return rebuild(loader, batch_sampler=sampler)
    size = loader.batch_size
    if size and isinstance(loader, DataLoaderDispatcher) and loader.split_batches:
        size //= ranks
    return rebuild(loader, batch_size=size, drop_last=loader.drop_last and not keep_last)


def length_is_exact(loader: Any) -> bool:
    """True for indexed data with stock samplers. Any other length is taken as an estimate."""
    if type(loader) not in (DataLoader, DataLoaderShard) or isinstance(loader.dataset, IterableDataset):
        return False
    batches = batch_sampler_of(loader)
    batches = batches.batches if isinstance(batches, Folded) else batches
    parts = [part for part in (batches, getattr(batches, "sampler", loader.sampler)) if part is not None]
    return all(type(part).__module__.startswith(_TRUSTED_SAMPLERS) for part in parts)


def seeded_sampler(loader: Any) -> Any:
    """The sampler whose `initial_seed` decides the order of the data, if there is one."""
    sampler = getattr(batch_sampler_of(loader), "sampler", None)
    return sampler if hasattr(sampler, "initial_seed") else None


def set_epoch(loader: Any, epoch: int) -> None:
    for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def skipping(trainer: Any, loader: Any, batches: int) -> Any:
    """An indexed loader that starts later, without loading what it skips."""
    return getattr(trainer, "get_resumed_dataloader", skip_first_batches)(loader, batches)


def generators_of(loader: Any) -> list[torch.Generator]:
    holders = (
        loader,
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    found = [getattr(holder, "generator", None) for holder in holders if not hasattr(holder, "initial_seed")]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def torch_loader_of(loader: Any) -> DataLoader[Any] | None:
    inner = getattr(loader, "base_dataloader", loader)
    return inner if isinstance(inner, DataLoader) else None


def without_repeats(loader: Any) -> Any:
    """A user's loader, less the rows that its DistributedSampler repeats to make the ranks even."""
    sampler = getattr(loader, "sampler", None)
    if type(loader) is not DataLoader or type(sampler) is not DistributedSampler or sampler.drop_last:
        return loader
    trimmed = _Trimmed(sampler, len(range(sampler.rank, len(loader.dataset), sampler.num_replicas)))  # type: ignore[arg-type]
    return (
        rebuild(loader, sampler=trimmed, batch_size=loader.batch_size, drop_last=loader.drop_last)
        if len(trimmed) < len(sampler)
        else loader
    )


@dataclass
class _Trimmed:
    sampler: Any
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return islice(self.sampler, self.length)

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)


class _Listed(list[list[int]]):
    def __init__(self, batches: Sequence[Sequence[int]], like: Any) -> None:
        super().__init__(map(list, batches))
        self.batch_size = getattr(like, "batch_size", None)
        self.drop_last = getattr(like, "drop_last", False)


@dataclass
class Folded:
    """One rank's batches when it stands in for `fold` ranks of a larger job, with that job's padding."""

    batches: Any
    rank: int
    ranks: int
    fold: int
    even_batches: bool

    def _shards(self, source: Any) -> list[Any]:
        count = self.ranks * self.fold
        return [
            BatchSamplerShard(source(), count, index, even_batches=self.even_batches)
            for index in range(self.rank, count, self.ranks)
        ]

    def __len__(self) -> int:
        return sum(map(len, self._shards(lambda: self.batches)))

    def __iter__(self) -> Iterator[list[int]]:
        epoch = list(self.batches)
        for turn in zip_longest(*self._shards(lambda: _Listed(epoch, self.batches))):
            yield from (batch for batch in turn if batch is not None)
