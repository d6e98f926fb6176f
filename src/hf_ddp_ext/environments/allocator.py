"""Keeping freed memory in glibc's allocator, which otherwise maps and clears each large tensor anew in every step."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Setting any of them ends glibc's own adjustment, so afterwards they get the values at which it would have arrived.
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_AFTERWARDS = {_M_MMAP_MAX: 65536, _M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20}


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Do nothing on other C libraries, or if the user has tuned the allocator."""
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting, value in _KEEPING.items():
        libc.mallopt(setting, value)
    try:
        yield
    finally:
        for setting, value in _AFTERWARDS.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)
