"""The private parts of torch.distributed that we use, and the work-arounds for a process group's life cycle."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from hf_ddp_ext.patching import Patcher

# Gloo's Windows transport cannot be woken by closing a connection.
CAN_CUT_GLOO = sys.platform != "win32"
_UNUSED_TAG = 0x7A11ED
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

# A backend of torch's, such as ProcessGroupGloo or ProcessGroupNCCL. torch's stubs lack most of their methods.
Backend = Any


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def default_backend() -> str:
    """Return one name such as "gloo", or a list such as "cuda:nccl,cpu:gloo" where devices differ."""
    config = str(dist.get_backend_config())
    names = {part.rpartition(":")[2] for part in config.split(",")}
    return names.pop() if len(names) == 1 else config


def default_timeout() -> float:
    with suppress(RuntimeError, AttributeError, IndexError):
        return float(backends_of(dist.distributed_c10d._get_default_group())[0].options._timeout.total_seconds())
    return 1800.0


def backends_of(group: dist.ProcessGroup) -> list[Backend]:
    """Return the group's distinct backends. A group written in Python is its own backend."""
    found = {id(backend): backend for backend in map(group._get_backend, group._device_types)}
    return list(found.values()) or [group]


def all_groups() -> list[dist.ProcessGroup]:
    """Return the default group and every group made from it, such as DeepSpeed's and a device mesh's."""
    return list(dist.distributed_c10d._world.pg_map)


def collectives_started(size: int) -> int:
    """Count the collectives that this rank has started, whoever asked for them, in all groups of `size` ranks."""
    total = 0
    for group in all_groups():
        with suppress(RuntimeError, AttributeError):
            if group.size() == size:
                total += sum(backend._get_sequence_number_for_group() for backend in backends_of(group))
    return total


def nccl_errors() -> set[str]:
    """Return what NCCL's watchdog has seen, such as TIMEOUT or COMM_ERROR. It keeps only a group's first error."""
    backends = [backend for group in all_groups() for backend in backends_of(group)]
    return {backend.get_error().name for backend in backends if hasattr(backend, "get_error")}


def set_timeout(backends: Iterable[Backend], seconds: float) -> None:
    for backend in backends:
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timedelta(seconds=seconds))


def nccl_ends_process_on_abort() -> bool:
    """Tell whether a group that was made without `let_nccl_be_aborted` would differ from one of ours."""
    return bool(torch.__version__ >= "2.7") and os.environ.get(_ERROR_HANDLING, "1") == "1"


def let_nccl_be_aborted() -> None:
    """Stop NCCL's watchdog from ending the process when a peer aborts. Our monitor acts on its timeouts instead.

    torchrun and Ray set the variable to 1, so that value is not taken for the user's wish. Before torch 2.7 the
    watchdog's findings cannot be read, so it stays in charge there.
    """
    if nccl_ends_process_on_abort():
        os.environ[_ERROR_HANDLING] = "0"


class NcclSettings(NamedTuple):
    """What a user can give to `init_process_group` for NCCL, and its replacements must keep."""

    device: torch.device | None = None
    options: Backend | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "NcclSettings":
        options = (getattr(backend, "options", None) for backend in backends_of(group))
        return cls(group.bound_device_id, next((each for each in options if hasattr(each, "config")), None))

    def as_arguments(self, limit: timedelta) -> dict[str, Any]:
        """The old options also hold the old group's name and ranks, so only the user's part is copied."""
        arguments: dict[str, Any] = {} if self.device is None else {"device_id": self.device}
        if self.options is not None:
            arguments["pg_options"] = options = type(self.options)(self.options.is_high_priority_stream)
            options.config = self.options.config
            options._timeout = limit
        return arguments


def init_process_group(
    backend: str, store: dist.Store, rank: int, size: int, timeout: float, settings: NcclSettings | None = None
) -> None:
    hook = sys.excepthook
    limit = timedelta(seconds=timeout)
    store.set_timeout(limit)  # NCCL connects in its first collective, by a read that has the store's timeout
    if "nccl" in backend:
        let_nccl_be_aborted()
    more = settings.as_arguments(limit) if settings else {}
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit, **more)
    # torch wraps the hook at each call, so tracebacks would gain one more "[rank0]:" with each group.
    if getattr(hook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = hook


def new_gloo(store: dist.Store, rank: int, size: int, timeout: float, address: str | None) -> Backend:
    """Connect a gloo backend that torch does not list, so that it changes no group's name or number."""
    gloo: Backend = dist.ProcessGroupGloo
    if address is None:
        return gloo(store, rank, size, timedelta(seconds=timeout))
    options = gloo._Options()
    options._timeout = timedelta(seconds=timeout)
    options._devices = [gloo.create_device(hostname=address)]
    return gloo(store, rank, size, options)


def abort(backend: Backend) -> None:
    """Make the backend's collectives fail: on gloo for all peers too, on NCCL for this rank only."""
    if not isinstance(backend, dist.ProcessGroupGloo):
        backend.abort()  # torch 2.6 has this on the backend only, not on the group
    elif CAN_CUT_GLOO:
        # abort() does nothing on gloo, but a receive that times out closes its connection. One peer is not
        # enough: ranks further along the ring would stay blocked.
        gloo: Backend = backend
        for peer in range(gloo.size()):
            if peer != gloo.rank():
                with suppress(RuntimeError):
                    gloo.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort_all_groups() -> None:
    """Abort every group at once, since one NCCL communicator's abort may wait for another's. Safe from any thread."""
    threads = [
        threading.Thread(target=abort, args=[backend], name="hf_ddp_ext-abort", daemon=True)
        for group in all_groups()
        for backend in backends_of(group)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def keep_if_stuck(backend: Backend) -> None:
    """Where gloo cannot be cut, its destructor would wait for collectives that never end, so it must never run."""
    if isinstance(backend, dist.ProcessGroupGloo) and not CAN_CUT_GLOO:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def destroy_all_groups(aborted: bool) -> None:
    if aborted:
        for group in all_groups():
            for backend in backends_of(group):
                keep_if_stuck(backend)
    if dist.is_initialized():
        dist.distributed_c10d.destroy_process_group()  # `keeping_default_group` does not reach this name


@contextmanager
def keeping_default_group() -> Iterator[None]:
    """Make other code's calls to start and to destroy the default group do nothing while there is one."""
    with Patcher() as patcher:
        patcher.apply(dist, "init_process_group", _init_unless_started)
        patcher.apply(dist, "destroy_process_group", _destroy_unless_default)
        yield


def _init_unless_started(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not dist.is_initialized():
        original(*args, **kwargs)


def _destroy_unless_default(original: Callable[..., None], group: dist.ProcessGroup | None = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)


def broadcast_coalesced(tensors: list[torch.Tensor], source: int) -> None:
    """Broadcast on the tensors' own device, in few messages, as DDP does with buffers."""
    dist._broadcast_coalesced(dist.distributed_c10d._get_default_group(), tensors, 250 << 20, source)


class CollectiveRefused(RuntimeError):
    """Raised in place of a collective that was started under `refusing_collectives`."""


@contextmanager
def refusing_collectives() -> Iterator[None]:
    """Raise before any collective, on any group, leaves this rank. It slows every operator, so use it briefly."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
            if "c10d" in func.namespace:
                raise CollectiveRefused(str(func))
            return func(*args, **(kwargs or {}))

    with Refuse():
        yield


def exit_now(code: int) -> NoReturn:
    """End the process from any thread, whatever the main one is blocked in, and even if its output is blocked."""

    def flush() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(1)
    os._exit(code)


def frame_of(thread_id: int) -> FrameType | None:
    return sys._current_frames().get(thread_id)
