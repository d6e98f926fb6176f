"""Averaging CPU tensors between the ranks of one Linux machine, without sockets."""

import mmap
import os
from contextlib import ExitStack, suppress

import torch

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.environments import network

_BLOCK_BYTES = 4 << 20  # tensors pass through in pieces, so that this is all the memory that a rank adds


class SharedArena:
    """One block of memory for each rank, which all of them can see."""

    def __init__(self, group: Group, blocks: list[torch.Tensor]) -> None:
        self._group, self._blocks = group, blocks

    @classmethod
    def create(cls, group: Group) -> "SharedArena | None":
        """Collective. Return None, on all ranks, unless each can map all the others' blocks.

        The blocks are anonymous files, so they are not bound by the size of /dev/shm and a kill leaves nothing.
        """
        with ExitStack() as stack:
            own = None
            with suppress(AttributeError, OSError):
                descriptor = os.memfd_create("hf_ddp_ext")
                stack.callback(os.close, descriptor)
                os.ftruncate(descriptor, _BLOCK_BYTES)
                own = (network.machine(), f"/proc/{os.getpid()}/fd/{descriptor}")
            cards = group.all_gather_object("setting up shared memory", own)
            paths = [card[1] for card in cards if card and card[0] == network.machine()]
            if len(paths) < group.size:
                return None
            blocks = []
            with suppress(OSError, ValueError):
                for path in paths:
                    with open(path, "r+b") as file:
                        blocks.append(torch.frombuffer(mmap.mmap(file.fileno(), _BLOCK_BYTES), dtype=torch.uint8))
            (failed,) = group.any("setting up shared memory", [len(blocks) < group.size])
        return None if failed else cls(group, blocks)

    def average(self, op: str, tensor: torch.Tensor) -> None:
        """Collective: replace a flat tensor by its mean over the ranks. Each rank adds up one part for everyone."""
        group, rank = self._group, self._group.rank
        others = [peer for peer in range(group.size) if peer != rank]
        # A block has a slot for each part. A rank's own slot carries its result, and the others its contributions.
        slots = [block.view(tensor.dtype).chunk(group.size) for block in self._blocks]
        room = len(slots[0][-1])
        for piece in tensor.split(room * group.size):
            parts = piece.tensor_split(group.size)
            for peer in others:
                slots[rank][peer][: len(parts[peer])].copy_(parts[peer])
            group.any(op, [False])  # all have written their contributions, and have read the last piece's results
            own = parts[rank]
            for peer in others:
                own.add_(slots[peer][rank][: len(own)])
            slots[rank][rank][: len(own)].copy_(own.div_(group.size))
            group.any(op, [False])  # all have written their results
            for peer in others:
                parts[peer].copy_(slots[peer][peer][: len(parts[peer])])
