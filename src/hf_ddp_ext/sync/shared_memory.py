"""Summing CPU tensors between the ranks of one Linux machine, in place and without sockets."""

import mmap
import os
from contextlib import ExitStack, suppress

import torch

from hf_ddp_ext.cluster import network
from hf_ddp_ext.sync.group import Group

_BLOCK_BYTES = 1 << 20  # stays in the cache between being summed and being handed out


class SharedArena:
    """One block of memory for each rank, which all of them can see."""

    def __init__(self, group: Group, blocks: list[torch.Tensor]) -> None:
        self._group, self._blocks = group, blocks
        self._used = 0
        self._parts: list[list[torch.Tensor]] = []

    @classmethod
    def create(cls, group: Group, size: int) -> "SharedArena | None":
        """Collective. None, on all ranks, unless each can map all the others' blocks.

        The blocks are anonymous files, so they are not bound by the size of /dev/shm and a kill leaves nothing.
        """
        with ExitStack() as stack:
            own = None
            with suppress(AttributeError, OSError):
                descriptor = os.memfd_create("hf_ddp_ext")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, size)
                own = [network.machine(), f"/proc/{os.getpid()}/fd/{descriptor}"]
            cards = group.exchange("setting up shared memory", own)
            if not all(card and card[0] == network.machine() for card in cards):
                return None
            blocks = []
            with suppress(OSError, ValueError):
                for _, path in cards:
                    with open(path, "r+b") as file:
                        blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8))
            mapped = group.exchange("setting up shared memory", len(blocks) == group.size)
        return cls(group, blocks) if all(mapped) else None

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """This rank's next tensor. All ranks take the same ones in the same order."""
        start, self._used = self._used, self._used + self.room_for(count, dtype)
        self._parts.append([block[start : start + count * dtype.itemsize].view(dtype) for block in self._blocks])
        return self._parts[-1][self._group.rank]

    @staticmethod
    def room_for(count: int, dtype: torch.dtype) -> int:
        return -(-count * dtype.itemsize // 64) * 64

    def sum(self, op: str) -> None:
        """Collective: replace each tensor by its sum over the ranks. Each rank does its share for everyone."""
        group = self._group
        group.exchange(op)  # all have finished writing
        for copies in self._parts:
            pieces = zip(*(copy.split(_BLOCK_BYTES // copy.element_size()) for copy in copies), strict=True)
            for total, *others in list(pieces)[group.rank :: group.size]:
                for other in others:
                    total.add_(other)
                for other in others:
                    other.copy_(total)
        group.exchange(op)  # all have finished their share
