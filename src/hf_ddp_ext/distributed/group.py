"""The ranks that train together, and collectives whose waits can be interrupted.

Every method that takes an `op` is collective: all members call it, in the same order. `op` says in a user's words
what the wait is for. A wait ends when the others come, or when `Observer.check` raises because one of them failed.

Small values travel over a gloo connection of our own. They never touch a GPU, and cannot be confused with the
collectives that the user's code and DDP run on the default group. Large tensors use the default group.
"""

import hashlib
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from hf_ddp_ext.distributed import codec, compat
from hf_ddp_ext.distributed.store import Store, pauses, within
from hf_ddp_ext.environments import network
from hf_ddp_ext.errors import DifferentOperations
from hf_ddp_ext.log import ranks_by_value

T = TypeVar("T")

# Every gather starts with a message of this size, so ranks in different gathers get an error, not garbage.
_HEADER_BYTES = 256
_GATHER_BYTES = 1 << 20
_SLICE = timedelta(milliseconds=50)
_SHUTDOWN_LIMIT_S = 10.0


class Observer(Protocol):
    """Whoever must know what this rank waits for, and can tell it that a peer has failed."""

    def waiting(
        self, op: str, ranks: Sequence[int], patient: bool = False, collective: str | None = None
    ) -> AbstractContextManager[None]: ...
    def check(self) -> None: ...
    def progress(self) -> None: ...


class Group:
    """Stands for torch's default process group, which it replaces after a failure and for parallel trials."""

    def __init__(self, store: Store, observer: Observer, rank: int, size: int) -> None:
        self._store = store
        self._observer = observer
        self._own = rank
        self.members = list(range(size))
        """The ranks in this group, by their number in the whole job."""
        self.name = "all.0"
        """It changes with each failure and regrouping, so that no key in the store is read twice."""
        self.ops = 0
        self.generation = 0
        """How often the default group has been replaced."""
        self.torch_group = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        self.backend = compat.default_backend() if self.torch_group else "gloo"
        self.aborted = False
        self.needs_recovery = False
        self._timeout = compat.default_timeout() if self.torch_group else 0.0
        self._settings = compat.NcclSettings.of(self.torch_group) if self.torch_group else None
        self._control: compat.Backend | None = None
        self._last_barrier: str | None = None
        self._last_work: dist.Work | None = None
        self._abort_lock = threading.Lock()
        self._warmed_up = False
        self._last_op = (0, 0)

    @property
    def rank(self) -> int:
        return self.members.index(self._own)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def family(self) -> str:
        """The part of the name that stays the same after a failure."""
        return self.name.rsplit(".", 1)[0]

    @property
    def device(self) -> torch.device:
        """Where a tensor must be for the default group to send it."""
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if self.backend in ("gloo", "mpi") or accelerator is None:
            return torch.device("cpu")
        return torch.device(accelerator.type, torch.get_device_module(accelerator.type).current_device())

    def collectives_started(self) -> int:
        """Count the collectives on torch's groups, whoever started them. Our small messages are not among them."""
        return compat.collectives_started(self.size) if self.size > 1 else 0

    def collectives_since_op(self) -> tuple[int, int]:
        """Return the number of our last completed operation, and the collectives that this rank has started since.

        Totals cannot be compared between ranks, because a send or a receive counts on two ranks only.
        """
        op, started = self._last_op
        return op, self.collectives_started() - started

    @contextmanager
    def waiting(self, op: str, collective: str = "a transfer") -> Iterator[None]:
        self.ops += 1
        with self._observer.waiting(op, self.members, collective=collective):
            yield
            self._last_op = (self.ops, self.collectives_started())

    # Collectives.

    def barrier(self, op: str) -> None:
        """Wait for all members through the store, which has no timeout and works when the group is broken."""
        if self.size == 1:
            return
        with self.waiting(op, "a barrier"):
            key = f"{self.name}/barrier/{self.ops}/{op}"
            self._count_to(key, self.size)
            if self.rank == 0 and self._last_barrier:
                self._store.delete(self._last_barrier)
            self._last_barrier = key

    def _count_to(self, key: str, total: int) -> None:
        if self._store.add(key) == total:
            return
        for _ in pauses():
            try:
                self._observer.check()
            except BaseException:
                # If everyone came, the failure happened after this barrier and belongs to what follows it.
                if self._store.add(key, 0) == total:
                    return
                raise
            if self._store.add(key, 0) == total:
                return

    def all_gather_object(self, op: str, value: T, on_device: bool = False) -> list[T]:
        """Return every member's value, by rank. A rank gets its own object back, and the others' on the CPU.

        With `on_device`, their large tensors stay on the device over which they came.
        """
        if self.size == 1:
            return [value]
        self._connect_control(op)
        large: list[torch.Tensor] = []
        data = codec.dumps(value, large)
        label = hashlib.sha256(op.encode()).digest()[:8]
        room = _HEADER_BYTES - 16
        header = label + len(data).to_bytes(8, "little") + (data if len(data) <= room else b"")
        with self.waiting(op, "a gather"):
            headers = self._gather_bytes(header, _HEADER_BYTES)
            if any(bytes(other[:8]) != label for other in headers):
                names = self._gather_bytes(op.encode()[:_HEADER_BYTES], _HEADER_BYTES)
                places = ranks_by_value(enumerate(bytes(name).rstrip(b"\0").decode(errors="replace") for name in names))
                listed = "; ".join(f"{ranks} in {name}" for name, ranks in places.items())
                raise DifferentOperations(f"Ranks are in different operations: {listed}. All must make the same calls.")
            sizes = [int.from_bytes(other[8:16], "little") for other in headers]
            parts = [other[16:] for other in headers]
            gathered = room < max(sizes) <= _GATHER_BYTES // self.size
            if gathered:
                parts = self._gather_bytes(data, max(sizes))
            values = []
            for rank, (part, size) in enumerate(zip(parts, sizes, strict=True)):
                if size > room and not gathered:
                    buffer = _as_tensor(data) if rank == self.rank else torch.empty(size, dtype=torch.uint8)
                    self._broadcast(buffer, rank)
                    part = buffer.numpy().data
                if rank == self.rank:
                    for tensor in large:
                        self._broadcast(tensor, rank)
                    values.append(value)
                else:
                    receive = partial(self._broadcast, source=rank)
                    values.append(codec.loads(part[:size], receive, self.device if on_device else None))
        return values

    def broadcast_object(self, op: str, value: T, source: int = 0) -> T:
        """Return the value of one member."""
        return self.all_gather_object(op, value if self.rank == source else None)[source]  # type: ignore[return-value]

    def any(self, op: str, flags: Sequence[bool]) -> list[bool]:
        """Return, for each flag, whether any member set it. All members pass equally many."""
        if self.size == 1:
            return list(flags)
        answers = self.all_gather_object(op, np.packbits(np.array(flags, bool)).tobytes())
        union = np.bitwise_or.reduce([np.frombuffer(answer, np.uint8) for answer in answers])
        return [bool(flag) for flag in np.unpackbits(union, count=len(flags))]

    def _gather_bytes(self, data: bytes, width: int) -> list[memoryview]:
        rows = torch.empty((self.size, width), dtype=torch.uint8)
        work = self._control.allgather([list(rows)], [_as_tensor(data.ljust(width, b"\0"))])  # type: ignore[union-attr]
        self.wait(work, on_gloo=True)
        return [row.data for row in rows.numpy()]

    def broadcast(self, op: str, tensors: Iterable[torch.Tensor], source: int) -> None:
        """Overwrite each tensor with the source's."""
        if self.size > 1:
            with self.waiting(op), torch.no_grad():
                for tensor in tensors:
                    self._broadcast(tensor, source)

    def _broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if tensor.numel():
            moved = tensor.detach().to(self.device).contiguous()
            self.wait(dist.broadcast(moved.view(-1).view(torch.uint8), source, async_op=True))
            if moved.data_ptr() != tensor.data_ptr() and self.rank != source:
                tensor.copy_(moved)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum a tensor over the members, in place. Call it inside `waiting`."""
        # On Windows, gloo ends the process with an access violation when it reduces a CUDA tensor.
        # NCCL takes no CPU tensor, such as the gradient of a scalar that the user left there.
        carrier = tensor.cpu() if sys.platform == "win32" else tensor.to(self.device) if tensor.is_cpu else tensor
        work = dist.all_reduce(carrier, async_op=True)
        if self.backend == "gloo":
            self.wait(work)
        else:
            work.wait()  # this only orders the device's streams
        if carrier is not tensor:
            tensor.copy_(carrier)

    def wait(self, work: dist.Work, on_gloo: bool = False) -> None:
        """Wait until a collective is done, or a peer has failed. Call it inside `waiting`."""
        on_gloo = on_gloo or self.backend == "gloo"
        for _ in pauses(0.002):
            if work.is_completed():
                break
            if on_gloo:
                with suppress(RuntimeError):
                    work.wait(_SLICE)  # unlike NCCL's, this timeout leaves the collective running
                    break
            self._observer.check()
        if self.aborted:
            self._observer.check()  # an aborted NCCL collective returns as usual, with rubbish in its tensors
        work.wait()
        # Whoever drops a collective last frees its tensors, which takes the GIL. If that is gloo's thread, and the
        # script has ended meanwhile, the process aborts.
        self._last_work = work if on_gloo else None
        self._observer.progress()

    # Connecting.

    def allow(self, seconds: float) -> None:
        """Let collectives wait at least this long, in this group and in those that replace it. It is not collective."""
        if self.torch_group is not None and seconds > self._timeout:
            self._timeout = seconds
            compat.default_store().set_timeout(timedelta(seconds=seconds))
            compat.set_timeout([*compat.backends_of(self.torch_group), self._control], seconds)

    def connect(self, op: str) -> None:
        """Wait for all members, and make the connections whose making cannot be interrupted while all are here."""
        if self._control is None:
            self._connect_control(op)
        else:
            self.barrier(op)
        if not self._warmed_up and self.size > 1 and "nccl" in self.backend:
            # NCCL connects each algorithm when it is first used, and chooses it by the kind and size of a message.
            for count in (1, 1 << 14, 1 << 22):
                dist.all_reduce(torch.zeros(count, device=self.device))
            one = torch.zeros(1, device=self.device)
            dist.broadcast(one, 0)
            dist.all_gather([torch.empty_like(one) for _ in self.members], one)
        self._warmed_up = True

    def _connect_control(self, op: str) -> None:
        if self._control is not None or self.size == 1:
            return
        keys = self._store.under(f"{self.name}/control")
        # Beside an adopted NCCL group nobody has told gloo which interface to use, and it would often take loopback.
        address = None if self.backend == "gloo" else network.own_address(self._store.host)
        if address and not network.is_loopback(address):
            keys.claim("outside", address)
        self.barrier(op)
        if address and network.is_loopback(address) and (outside := keys.peek("outside", str)):
            address = network.route_to(outside)
        with self.waiting(op):
            self._control = compat.new_gloo(keys.for_torch(), self.rank, self.size, self._timeout, address)

    def _close_control(self, cut: bool) -> None:
        if self._control is not None and cut:
            compat.abort(self._control)
            compat.keep_if_stuck(self._control)
        self._control = self._last_work = None

    # Failures and regrouping.

    def abort(self, name: str) -> None:
        """Free this rank from a collective that is not ours, unless it has already left the group called `name`."""
        with self._abort_lock:
            if name == self.name and not self.needs_recovery and not self.aborted and self.size > 1:
                self.aborted = True
                compat.abort_all_groups()

    def recover(self, patience: float | None = None) -> bool:
        """Bring all members back in step after a failure. Return False if some did not come in `patience` seconds.

        The process group is kept if no collective was left half done, as when all ranks raise in the same place.
        """
        with self._abort_lock:
            self.needs_recovery = True
        following = f"{self.family}.{int(self.name.rsplit('.', 1)[1]) + 1}"
        if self.size > 1:
            keys = self._store.under(f"{self.name}/recover")
            with self._observer.waiting("recovery from the failure", self.members):
                started = self.collectives_started()
                if self.aborted or keys.claim("collectives", started) != started:
                    keys.set("broken", True)
                if not self._everyone_came(keys, patience):
                    self.name = following
                    return False
                self._close_control(cut=True)
                if keys.peek("broken"):
                    self._replace(following, self.members, broken=True)
        self.name = following
        self.ops = 0
        self.needs_recovery = False
        self._last_op = (0, self.collectives_started())
        return True

    def all_arrive(self, op: str, patience: float) -> bool:
        """Wait for the others for at most `patience` seconds. All that came get the same answer."""
        with self.waiting(op):
            return self._everyone_came(self._store.under(f"{self.name}/{self.ops}/{op}"), patience)

    def _everyone_came(self, keys: Store, patience: float | None) -> bool:
        """Reach one answer for all, so that nobody builds a group with a rank that has just given up."""
        if keys.add("arrived") == self.size:
            return bool(keys.claim("everyone", True))
        for _ in pauses(limit=patience):
            if (answer := keys.peek("everyone", bool)) is not None:
                return bool(answer)
        return bool(keys.claim("everyone", False))

    def regroup(self, family: str, members: list[int], op: str, everyone: Sequence[int], patient: bool) -> None:
        """Leave this group for a new one. It is collective over `everyone`, which may span several groups."""
        self.name = f"{family}.0"
        self.ops = 0
        with self._observer.waiting(op, everyone, patient):
            # Nobody closes its sockets while a peer may still be reading from them.
            self._count_to(f"{family.split('/')[0]}/regroup", len(everyone))
            self._close_control(cut=False)
            self._replace(self.name, members, broken=False)
        self._last_op = (0, 0)

    def _replace(self, name: str, members: list[int], broken: bool) -> None:
        """NCCL connects only at the next `connect`, when the failed step's device memory has been freed."""
        if broken and not self.aborted:
            compat.abort_all_groups()
        compat.destroy_all_groups(broken)
        self.generation += 1
        self.torch_group = None
        self.members = members
        self.aborted = False
        self._warmed_up = False
        store = self._store.under(f"{name}/torch").reconnect().for_torch()
        compat.init_process_group(self.backend, store, self.rank, self.size, self._timeout, self._settings)
        self.torch_group = dist.group.WORLD

    def close(self, failed: bool) -> None:
        """Shut down at exit, since gloo's threads can abort an interpreter that ends around them."""
        broken = failed or self.needs_recovery or self.aborted
        if self.torch_group is not None and self.torch_group is dist.group.WORLD:
            if broken and not self.aborted:
                compat.abort_all_groups()
            time.sleep(0.05)  # lets go of the GIL, for other code's last collective; see `wait`
            if self.backend == "gloo":
                compat.destroy_all_groups(broken)
            else:
                try:  # NCCL's shutdown is collective, and a peer may be gone or busy for hours
                    within(_SHUTDOWN_LIMIT_S, lambda: compat.destroy_all_groups(broken))
                except (TimeoutError, RuntimeError):
                    compat.abort_all_groups()
        self._close_control(cut=broken)
        self.torch_group = None


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
