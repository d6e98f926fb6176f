"""Averaging CPU tensors between the ranks of one Linux machine, without sockets."""

import mmap
import os
import select
import weakref
from contextlib import ExitStack, suppress

import torch

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.environments import network

# Tensors pass through in pieces, so a block is all the memory that a rank adds. Smaller blocks are slower.
_BLOCK_BYTES = 2 << 20
_ALIGNMENT = 64
_POLL_MS = 50


class _PipeBarrier:
    """Each rank writes a byte to every other rank's pipe, and waits for as many in its own.

    A step needs dozens of barriers. Through gloo's threads and sockets, they took longer than the averaging itself.
    """

    def __init__(self, group: Group, paths: list[str]) -> None:
        self._group = group
        with ExitStack() as stack:
            self._others: list[int] = []
            for path in paths:
                # With both ends open, writing to the pipe of a rank that has died raises no SIGPIPE.
                self._others.append(os.open(path, os.O_RDWR | os.O_NONBLOCK))
                stack.callback(os.close, self._others[-1])
            weakref.finalize(self, stack.pop_all().close)
        self._own = self._others.pop(group.rank)
        self._poll = select.poll()
        self._poll.register(self._own, select.POLLIN)

    def wait(self, op: str) -> None:
        for pipe in self._others:
            os.write(pipe, b"\0")
        missing = len(self._others)

        def have_all_come() -> bool:
            nonlocal missing
            while missing and self._poll.poll(_POLL_MS):
                missing -= len(os.read(self._own, missing))
            return not missing

        self._group.wait_until(op, have_all_come)


class SharedArena:
    """One block of memory for each rank, which all of them can see. After a failure, the ranks need a new one."""

    def __init__(self, group: Group, blocks: list[torch.Tensor], barrier: _PipeBarrier) -> None:
        self._group = group
        self._barrier = barrier
        # A block has a slot for each rank. A rank's own slot carries its result, and the others its contributions.
        self._slot_bytes = _BLOCK_BYTES // group.size // _ALIGNMENT * _ALIGNMENT
        self._slots = [block[: self._slot_bytes * group.size].view(group.size, -1) for block in blocks]

    @classmethod
    def create(cls, group: Group) -> "SharedArena | None":
        """Collective. Return None, on all ranks, unless each can open all the others' blocks and pipes.

        The blocks are anonymous files, so they are not bound by the size of /dev/shm and a kill leaves nothing.
        """
        with ExitStack() as stack:
            own = None
            with suppress(AttributeError, OSError):
                memory = os.memfd_create("hf_ddp_ext")
                stack.callback(os.close, memory)
                os.ftruncate(memory, _BLOCK_BYTES)
                pipe = os.pipe()
                for end in pipe:
                    stack.callback(os.close, end)
                own = (network.machine(), f"/proc/{os.getpid()}/fd/{memory}", f"/proc/{os.getpid()}/fd/{pipe[0]}")
            cards = group.all_gather_object("setting up shared memory", own)
            paths = [card[1:] for card in cards if card and card[0] == network.machine()]
            if len(paths) < group.size:
                return None
            arena = None
            with suppress(OSError, ValueError):
                arena = cls(group, [_map(block) for block, _ in paths], _PipeBarrier(group, [end for _, end in paths]))
            (failed,) = group.any("setting up shared memory", [arena is None])
        return None if failed else arena

    def average(self, op: str, tensor: torch.Tensor) -> None:
        """Collective: replace a flat tensor by its mean over the ranks. Each rank adds up one part for everyone."""
        group = self._group
        rank = self._group.rank
        others = [peer for peer in range(group.size) if peer != rank]
        slots = [block.view(tensor.dtype) for block in self._slots]
        for index, piece in enumerate(tensor.split(self._slot_bytes // tensor.itemsize * group.size)):
            parts = piece.tensor_split(group.size)
            for peer in others:
                slots[rank][peer, : len(parts[peer])].copy_(parts[peer])
            # Wait until all have written their contributions, and have read the last piece's results.
            if index == 0:
                group.any(op, [False])  # a rank may be late, dead or in another operation here, which gloo can tell
            else:
                self._barrier.wait(op)
            own = parts[rank]
            for peer in others:
                own.add_(slots[peer][rank, : len(own)])
            slots[rank][rank, : len(own)].copy_(own.div_(group.size))
            self._barrier.wait(op)  # all have written their results
            for peer in others:
                parts[peer].copy_(slots[peer][peer, : len(parts[peer])])


def _map(path: str) -> torch.Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), _BLOCK_BYTES), dtype=torch.uint8)
