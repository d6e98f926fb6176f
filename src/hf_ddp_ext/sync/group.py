"""The ranks that train together, and collectives whose waits can be interrupted.

Every method that takes an `op` is collective: all members call it, in the same order. `op` says in a user's words
what the wait is for. A wait ends when the others come, or when `Observer.check` raises because one of them failed.
"""

import hashlib
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist

from hf_ddp_ext.log import ranks_by_value
from hf_ddp_ext.sync import c10d, codec
from hf_ddp_ext.sync.store import Store, pauses

# Every exchange starts with a message of this size, so ranks in different exchanges get an error, not garbage.
_HEADER_BYTES = 256
_GATHER_BYTES = 1 << 20
_CHUNK_BYTES = 64 << 20
_SLICE = timedelta(milliseconds=50)


class Observer(Protocol):
    def waiting(self, op: str, ranks: Sequence[int], patient: bool = False) -> AbstractContextManager[None]: ...
    def check(self) -> None: ...
    def progress(self) -> None: ...


class Group:
    """Stands for torch's default process group, which it replaces after a failure and for parallel trials."""

    def __init__(self, store: Store, observer: Observer, rank: int, size: int) -> None:
        self._store = store
        self._observer = observer
        self._own = rank
        self.members = list(range(size))
        """By their rank in the whole job."""
        self.name = "all.0"
        """Changes with each failure and regrouping, so that no key in the store is read twice."""
        self.ops = 0
        self.torch_group: Any = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        self.backend = c10d.default_backend() if self.torch_group else "gloo"
        self._timeout = c10d.default_timeout() if self.torch_group else 0.0
        self._last_meeting: str | None = None
        self._last_work: Any = None
        self._severing = threading.Lock()
        self._severed = False
        self._recovering = self._left_one_undone = self._connected = False

    @property
    def rank(self) -> int:
        return self.members.index(self._own)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def device(self) -> torch.device:
        if "gloo" in self.backend or self.backend == "mpi":
            return torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator()
        kind = accelerator.type if accelerator else "cuda"
        return torch.device(kind, torch.get_device_module(kind).current_device())

    def collectives_started(self) -> int | None:
        return c10d.collectives_started(self.torch_group) if self.size > 1 else 0

    def waiting(self, op: str) -> AbstractContextManager[None]:
        self.ops += 1
        return self._observer.waiting(op, self.members)

    def meet(self, op: str) -> None:
        """A barrier through the store: it has no timeout of its own, and is safe whatever the others are in."""
        if self.size == 1:
            return
        with self.waiting(op):
            key = f"{self.name}/meet/{self.ops}/{op}"
            self._count_to(key, self.size)
            if self.rank == 0 and self._last_meeting:
                self._store.delete(self._last_meeting)
            self._last_meeting = key

    def _count_to(self, key: str, total: int) -> None:
        if self._store.add(key) == total:
            return
        for _ in pauses():
            try:
                self._observer.check()
            except BaseException:
                # If everyone came, the failure happened after this meeting and belongs to what follows it.
                if self._store.add(key, 0) == total:
                    return
                raise
            if self._store.add(key, 0) == total:
                return

    def exchange(self, op: str, value: Any = None) -> list[Any]:
        """Every member's value, by rank. Small values cost one collective."""
        if self.size == 1:
            return [value]
        data = codec.dumps(value)
        label = hashlib.sha256(op.encode()).digest()[:8]
        room = _HEADER_BYTES - 16
        header = label + len(data).to_bytes(8, "little") + (data if len(data) <= room else op.encode()[:room])
        with self.waiting(op):
            headers = self._gather(header, _HEADER_BYTES)
            if any(bytes(other[:8]) != label for other in headers):
                names = ranks_by_value(enumerate(self._gather_text(op)))
                listed = "; ".join(f"{ranks} in {name}" for name, ranks in names.items())
                raise RuntimeError(f"Ranks are in different operations: {listed}. All ranks must make the same calls.")
            sizes = [int.from_bytes(other[8:16], "little") for other in headers]
            if max(sizes) <= room:
                parts = [other[16:] for other in headers]
            elif max(sizes) * self.size <= _GATHER_BYTES:
                parts = self._gather(data, max(sizes))
            else:
                return [self._send(data, rank, size, headers[rank][16:]) for rank, size in enumerate(sizes)]
        return [codec.loads(part[:size]) for part, size in zip(parts, sizes, strict=True)]

    def share(self, op: str, value: Any, source: int = 0) -> Any:
        """The value of one member, which gets its own object back."""
        values = self.exchange(op, value if self.rank == source else None)
        return value if self.rank == source else values[source]

    def _gather(self, data: bytes, width: int) -> list[Any]:
        own = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8).to(self.device)
        rows = torch.empty((self.size, width), dtype=torch.uint8, device=self.device)
        self.finish(dist.all_gather(list(rows), own, async_op=True))
        return [row.data for row in rows.cpu().numpy()]

    def _gather_text(self, text: str) -> list[str]:
        rows = self._gather(text.encode()[:_HEADER_BYTES], _HEADER_BYTES)
        return [bytes(row).rstrip(b"\0").decode(errors="replace") for row in rows]

    def _send(self, data: bytes, source: int, size: int, inline: Any) -> Any:
        if size <= len(inline):
            return codec.loads(inline[:size])
        whole = np.frombuffer(data, np.uint8).copy() if source == self.rank else np.empty(size, np.uint8)
        for chunk in torch.from_numpy(whole).split(_CHUNK_BYTES):
            self._broadcast(chunk, source)
        return codec.loads(whole.data)

    def broadcast(self, op: str, tensors: Iterable[torch.Tensor], source: int) -> None:
        """Overwrite each tensor with the source's."""
        if self.size > 1:
            with self.waiting(op), torch.no_grad():
                for tensor in tensors:
                    self._broadcast(tensor, source)

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.numel():
            moved = tensor.detach().to(self.device).contiguous()
            self.finish(dist.broadcast(moved.view(-1).view(torch.uint8), source, async_op=True))
            if moved.data_ptr() != tensor.data_ptr():
                tensor.copy_(moved)

    def start_sum(self, tensor: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Begin an all-reduce. After `finish`, the returned tensor holds the sum; it is a copy on Windows GPUs."""
        # There, gloo ends the process with an access violation when it reduces a CUDA tensor.
        carrier = tensor.cpu() if sys.platform == "win32" else tensor
        return dist.all_reduce(carrier, async_op=True), carrier

    def finish(self, work: Any) -> None:
        """Wait for a collective. Call it inside `waiting`."""
        for _ in pauses(0.002):
            if work.is_completed():
                break
            if self.backend == "gloo":
                try:
                    work.wait(_SLICE)  # unlike NCCL's, this timeout leaves the collective running
                    break
                except RuntimeError:
                    pass
            try:
                self._observer.check()
            except BaseException:
                # With two backends, torch counts the collectives of one only, so `recover` could miss this.
                self._left_one_undone = ":" in self.backend
                raise
        work.wait()
        # Whoever drops a collective last frees its tensors, which takes the GIL. If that is gloo's thread, and the
        # script has ended meanwhile, the process aborts.
        self._last_work = work if self.backend == "gloo" else None
        self._observer.progress()

    def sever(self, name: str) -> None:
        """Free this rank from a collective that is not ours, unless it has already left the group called `name`."""
        with self._severing:
            if name == self.name and not self._recovering and not self._severed and self.size > 1:
                self._severed = True
                c10d.sever(self.torch_group, self.backend)

    def recover(self, patience: float | None = None) -> bool:
        """Bring all members back in step after a failure. False if some did not come within `patience` seconds.

        The process group is kept if no collective was left half done, as when all ranks raise in the same place.
        """
        with self._severing:
            self._recovering = True
        family, attempt = self.name.rsplit(".", 1)
        following = f"{family}.{int(attempt) + 1}"
        if self.size > 1:
            keys = self._store.under(f"{self.name}/recover")
            with self._observer.waiting("recovery from the failure", self.members):
                started = None if self._left_one_undone else self.collectives_started()
                if self._severed or started is None or keys.claim("collectives", started) != started:
                    keys.set("broken", True)
                if not self._everyone_came(keys, patience):
                    self.name = following
                    return False
                if keys.peek("broken"):
                    self._replace(following, self.members, broken=True)
        self.name, self.ops, self._recovering = following, 0, False
        return True

    def _everyone_came(self, keys: Store, patience: float | None) -> bool:
        """One verdict for all, so that nobody builds a group with a rank that has just given up."""
        began = time.monotonic()
        if keys.add("arrived") == self.size:
            return bool(keys.claim("verdict", True))
        for _ in pauses():
            if (verdict := keys.peek("verdict")) is not None:
                return bool(verdict)
            if patience is not None and time.monotonic() - began > patience:
                break
        return bool(keys.claim("verdict", False))

    @property
    def needs_recovery(self) -> bool:
        return self._recovering

    def regroup(self, family: str, members: list[int], op: str, everyone: Sequence[int], patient: bool) -> None:
        """Leave this group for a new one. Collective over `everyone`, which may span several groups."""
        self.name, self.ops = f"{family}.0", 0
        with self._observer.waiting(op, everyone, patient):
            # Nobody closes its sockets while a peer may still be reading from them.
            self._count_to(f"{family.split('/')[0]}/regroup", len(everyone))
            self._replace(self.name, members, broken=False)

    def _replace(self, name: str, members: list[int], broken: bool) -> None:
        if broken and not self._severed:
            c10d.sever(self.torch_group, self.backend)
        c10d.discard(self.torch_group, self.backend, broken)
        self.torch_group, self._last_work, self.members, self._severed = None, None, members, False
        c10d.start(self.backend, self._store.under(f"{name}/torch").for_torch(), self.rank, self.size, self._timeout)
        self.torch_group = dist.group.WORLD
        self._left_one_undone = self._connected = False
        self.connect()

    def connect(self) -> None:
        """NCCL connects in its first collective, where it cannot be aborted. Do that while all are known to be here."""
        if not self._connected and self.size > 1 and "nccl" in self.backend:
            dist.all_reduce(torch.zeros(1, device="cuda"))
        self._connected = True

    def close(self) -> None:
        """At exit: gloo's threads can abort an interpreter that shuts down around them."""
        if self.torch_group is not None and self.torch_group is dist.group.WORLD:
            broken = self._recovering or self._severed
            if broken and not self._severed:
                c10d.sever(self.torch_group, self.backend)
            time.sleep(0.05)  # lets go of the GIL, for other code's last collective; see `finish`
            c10d.discard(self.torch_group, self.backend, broken)
        self.torch_group = None
