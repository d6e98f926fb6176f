"""The private parts of torch.distributed that we use, and the work-arounds for its life cycle."""

import ctypes
import os
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Gloo's Windows transport cannot be woken by closing a connection.
CAN_CUT_GLOO = sys.platform != "win32"
_UNUSED_TAG = 0x7A11ED


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def default_backend() -> str:
    """One name such as "gloo", or a list such as "cuda:nccl,cpu:gloo" where devices differ."""
    config = str(dist.get_backend_config())
    names = {part.rpartition(":")[2] for part in config.split(",")}
    return names.pop() if len(names) == 1 else config


def default_timeout() -> float:
    group: Any = dist.group.WORLD
    with suppress(RuntimeError, AttributeError, IndexError):
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return 1800.0


def collectives_started(group: Any) -> int | None:
    """How many collectives this rank has started on `group`, whoever started them."""
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def start(backend: str, store: Any, rank: int, size: int, timeout: float) -> None:
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))
    # torch wraps the hook at each call, so tracebacks would gain one more "[rank0]:" with each group.
    if getattr(hook, "__name__", "") == "_distributed_excepthook":
        sys.excepthook = hook


def sever(group: Any, backend: str) -> None:
    """Make every collective on `group` fail, here and on all peers. Safe from any thread."""
    if "gloo" not in backend or "nccl" in backend:
        group.abort()
    if "gloo" in backend and CAN_CUT_GLOO:
        # abort() does nothing on gloo, but a receive that times out closes its connection. One peer is not
        # enough: ranks further along the ring would stay blocked.
        for peer in range(group.size()):
            if peer != group.rank():
                with suppress(RuntimeError):
                    group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def discard(group: Any, backend: str, broken: bool) -> None:
    if broken and "gloo" in backend and not CAN_CUT_GLOO:
        # Its destructor would wait for collectives that never end, so it must never run.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
    if dist.is_initialized():
        dist.destroy_process_group()


def exit_now(code: int) -> None:
    """End the process from any thread, whatever the main one is blocked in."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)


def frame_of(thread_id: int) -> Any:
    return sys._current_frames().get(thread_id)
