"""Turning whatever loader Trainer or the user made into one that yields each example once."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from hf_ddp_ext.bridge import loaders
from hf_ddp_ext.bridge.loaders import Sharing
from hf_ddp_ext.sync.group import Group
from hf_ddp_ext.watch.signals import OutliveSigterm


@dataclass
class Source:
    loader: Any
    sharing: Sharing
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        inner = loaders.torch_loader_of(self.loader)
        if inner is not None and inner.num_workers and not isinstance(inner.worker_init_fn, OutliveSigterm):
            inner.worker_init_fn = OutliveSigterm(inner.worker_init_fn)

    @property
    def dispatched(self) -> bool:
        """Rank 0 reads the batches of all ranks, in turn."""
        return self.sharing is Sharing.DISPATCHED

    def length(self) -> int | None:
        """This rank's batches, by the loader's own account."""
        with suppress(TypeError, AttributeError, NotImplementedError):
            shared = self.sharing in (Sharing.DISPATCHED, Sharing.STRIDED)
            return len(range(self.rank, len(self.loader), self.ranks)) if shared else len(self.loader)
        return None

    def open(self) -> Iterator[Any]:
        if self.dispatched and self.rank:
            torch.empty((), dtype=torch.int64).random_()  # the seed that opening a loader draws, as it does in stock
            return iter(())
        if self.sharing is Sharing.STRIDED:
            return islice(self.loader, self.rank, None, self.ranks)
        return iter(self.loader)

    def deal(self, group: Group, read: list[Any]) -> list[Any]:
        """Collective for a dispatched source: this rank's part of what was read."""
        if not self.dispatched:
            return read
        others = [None if index % self.ranks == 0 else batch for index, batch in enumerate(read)]
        shared = group.share("rank 0's batches", others)
        return list((shared if self.rank else read)[self.rank :: self.ranks])


class _Rows(IterableDataset[Any]):
    def __init__(self, shard: Any) -> None:
        self._shard = shard

    def __iter__(self) -> Iterator[Any]:
        return iter(self._shard.iter_rows())


def ray_shard(loader: Any, batch_size: int) -> Any:
    """A loader for a Ray Data shard, given as it is or as its batches. None for any other data."""
    dataset = loaders.dataset_of(loader)
    if not type(dataset).__module__.startswith("ray.data"):
        return None
    if hasattr(dataset, "iter_rows"):
        return DataLoader(_Rows(dataset), batch_size, collate_fn=loader.collate_fn)
    return dataset


def is_presharded(trainer: Any) -> bool:
    dataset = trainer.train_dataset
    named = getattr(trainer.args, "ddp_presharded_data", False)
    return bool(named) or loaders.is_split_by_node(dataset) or type(dataset).__module__.startswith("ray.data")


def for_training(trainer: Any, loader: Any, group: Group, fold: int | None) -> Source:
    sharing = loaders.sharing(loader)
    if getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance" and (fold or is_presharded(trainer)):
        raise ValueError(
            'train_sampling_strategy="batch_rebalance" shares out the data by itself, so it cannot be used with '
            'presharded data or ranks_per_trial. Use "group_by_length".'
        )
    if (shard := ray_shard(loader, trainer.args.train_batch_size)) is not None:
        loader, sharing = shard, Sharing.OWN
    elif is_presharded(trainer) and hasattr(loader, "base_dataloader"):
        loader, sharing = loaders.whole(loader, group.size), Sharing.OWN
    elif sharing in (Sharing.DISPATCHED, Sharing.STRIDED):
        loader = loaders.whole(loader, group.size)
    elif sharing is Sharing.SPLIT:
        if sampler := loaders.seeded_sampler(loader):
            # Ranks may be seeded differently on purpose, but must cut one and the same order into parts.
            sampler.initial_seed = group.share("the order of the data", sampler.initial_seed)
        if fold is not None:
            even = trainer.accelerator.even_batches
            folded = loaders.Folded(loaders.batch_sampler_of(loader), group.rank, group.size, fold, even)
            loader = loaders.rebuild(loader, batch_sampler=folded)
    else:
        loader = loaders.without_repeats(loader)
    return Source(loader, sharing, group.rank, group.size)
