"""The job's key-value store. It still works when the process group is broken.

Anyone who reaches the store's port can write to it. So each value begins with an HMAC of itself and of its key's name,
and a value is a pickle only where that HMAC is under a secret of the ranks. Without a secret the HMAC is a mere
checksum, and the value is JSON whose shape the reader checks.
"""

import hmac
import json
import pickle
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from hf_ddp_ext.distributed.shapes import fits
from hf_ddp_ext.environments import network

# Windows builds of torch have only the older server.
USE_LIBUV = sys.platform != "win32"
_FOREVER = timedelta(days=365)
_ABSENT = secrets.token_hex(8).encode()
_MAC_BYTES = 32
# The server takes at most 8 MiB in a value, so a longer one is stored in parts under a mark that counts them.
_PART_BYTES = 4 << 20
_IN_PARTS = re.compile(rb"parts:(\d{1,4})")
_COUNT = re.compile(rb"\d{1,18}")

T = TypeVar("T")


class ForeignValue(dist.DistError):
    """The store holds a value that is damaged, or that no rank of this job wrote."""

    remedy = (
        "Give each job a master port of its own, let only the job's hosts reach that port, and install the same "
        "hf_ddp_ext on all of them."
    )


@dataclass(frozen=True)
class Store:
    """Keys under a prefix. Only `take` waits for another rank."""

    raw: "dist.Store | MemoryStore"
    prefix: str = ""
    secret: bytes = field(default=b"", repr=False)
    """With one, values may be any objects. It must never have passed through the store."""
    on_foreign: Callable[[ForeignValue], None] | None = None
    """It is called before ForeignValue is raised, in the thread that read the value, and may end the process."""

    def under(self, name: str) -> "Store":
        return replace(self, prefix=f"{self.prefix}{name}/")

    def for_torch(self) -> dist.Store:
        assert not isinstance(self.raw, MemoryStore)
        return dist.PrefixStore(self.prefix, self.raw)

    @property
    def _server(self) -> "dist.Store | MemoryStore":
        server = self.raw
        while isinstance(server, dist.PrefixStore):
            server = server.underlying_store
        return server

    @property
    def host(self) -> str | None:
        return self._server.host if isinstance(self._server, dist.TCPStore) else None

    def reconnect(self) -> "Store":
        """The same keys over a connection of its own, since a call that blocks holds up all others."""
        server = self._server
        if isinstance(server, MemoryStore):
            return self
        if isinstance(server, dist.TCPStore):
            return replace(self, raw=connect(server.host, server.port, 60))
        return replace(self, raw=server.clone() if hasattr(server, "clone") else server)

    def set(self, key: str, value: object) -> None:
        data = self._encode(key, value)
        if len(data) > _PART_BYTES:
            starts = range(0, len(data), _PART_BYTES)
            for index, start in enumerate(starts):
                self._put(f"{key}/part/{index}", data[start : start + _PART_BYTES])
            data = b"parts:%d" % len(starts)
        self._put(key, data)

    def peek(self, key: str, shape: object = object, remove: bool = False) -> Any:
        """Return the value, or None if there is none. `shape` is its type, as `shapes.fits` takes it."""
        data = self._get(key)
        parts = []
        if data == _ABSENT:
            return None
        if mark := _IN_PARTS.fullmatch(data):
            parts = [f"{key}/part/{index}" for index in range(int(mark[1]))]
            data = b"".join(map(self._get, parts))
        for each in [key, *parts] if remove else []:
            self.delete(each)
        return self._decode(key, data, shape)

    def claim(self, key: str, value: T, shape: object = None) -> T:
        """Set the key to a small value unless it is set. Return the value that won, by default of the same type."""
        won: T = self._decode(key, self._get(key, b"", self._encode(key, value)), shape or type(value))
        return won

    def take(self, key: str) -> Any:
        """Wait for the key without limit, and remove it. It is for threads whose owner ends them by setting it."""
        while (value := self.peek(key, remove=True)) is None:
            self.raw.wait([self.prefix + key], _FOREVER)
        return value

    def add(self, key: str, amount: int = 1) -> int:
        """Add to a counter, and return it. It is read first, since the server hangs up if it is not a number."""
        data = self._get(key)
        if data != _ABSENT and not _COUNT.fullmatch(data):
            self._refuse(key)
        if amount:
            return int(self.raw.add(self.prefix + key, amount))
        return 0 if data == _ABSENT else int(data)

    def delete(self, key: str) -> None:
        self.raw.delete_key(self.prefix + key)

    def _put(self, key: str, data: bytes) -> None:
        self.raw.set(self.prefix + key, data)  # type: ignore[arg-type]

    def _get(self, key: str, expected: bytes = _ABSENT, new: bytes = _ABSENT) -> bytes:
        """Read in one round trip: for a missing key, compare_set answers with what it was given."""
        return self.raw.compare_set(self.prefix + key, expected, new)  # type: ignore[arg-type]

    def _mac(self, key: str, body: bytes) -> bytes:
        return hmac.digest(self.secret, f"{self.prefix}{key}\0".encode() + body, "sha256")

    def _encode(self, key: str, value: object) -> bytes:
        body = pickle.dumps(value) if self.secret else json.dumps(value).encode()
        return self._mac(key, body) + body

    def _decode(self, key: str, data: bytes, shape: object) -> Any:
        body = data[_MAC_BYTES:]
        if not hmac.compare_digest(data[:_MAC_BYTES], self._mac(key, body)):
            self._refuse(key)
        if self.secret:
            return pickle.loads(body)
        with suppress(ValueError, RecursionError):
            if fits(value := json.loads(body), shape):
                return value
        self._refuse(key)

    def _refuse(self, key: str) -> NoReturn:
        if not self.secret:  # the key may be one of those by which the ranks tell each other of a failure
            self.delete(key)
        error = ForeignValue(
            f"The job's store holds a damaged value, or one that no rank of this job wrote, at {self.prefix + key!r}. "
            "It was not used."
        )
        if self.on_foreign:
            self.on_foreign(error)
        raise error


class MemoryStore:
    """What `Store` needs of torch's, for a job of one process."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = value
            self._changed.notify_all()

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        with self._changed:
            if self._values.get(key, b"") == expected:
                self.set(key, value)
            return bytes(self._values.get(key, expected))

    def wait(self, keys: list[str], timeout: timedelta) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(key in self._values for key in keys))

    def add(self, key: str, amount: int) -> int:
        with self._changed:
            self._values[key] = str(int(self._values.get(key, 0)) + amount).encode()
            return int(self._values[key])

    def delete_key(self, key: str) -> None:
        with self._changed:
            self._values.pop(key, None)


def serve(port: int, on_all_interfaces: bool = False) -> dist.TCPStore:
    """Start the server, on loopback by default. Others in this process, such as torch's launcher, may share it.

    Raise OSError or RuntimeError if the port is taken.
    """
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": USE_LIBUV}
    # A server that this process already has is shared by torch, which would leave a second socket unanswered.
    if not on_all_interfaces and not network.is_own_port(port):
        # torch binds all interfaces whatever host it is given, but it takes over a socket that is already bound.
        listener = socket.create_server((network.LOOPBACK, port))
        port = listener.getsockname()[1]  # the system's choice, if it was 0
        options["master_listen_fd"] = listener.detach()
        # Before torch 2.8, only the older of its two servers can do that. Clients work with either.
        options["use_libuv"] &= torch.__version__ >= "2.8"
    return dist.TCPStore(network.LOOPBACK, port, None, True, timedelta(seconds=60), **options)


def connect(host: str, port: int, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, None, False, timedelta(seconds=timeout), use_libuv=USE_LIBUV)


def pauses(longest: float = 0.05, limit: float | None = None) -> Iterator[None]:
    """Pace a polling loop, for at most `limit` seconds. It never adds more than a tenth to the time already waited."""
    began = time.monotonic()
    while True:
        yield
        waited = time.monotonic() - began
        if limit is not None and waited > limit:
            return
        time.sleep(min(longest, max(0.0002, waited / 10)))


def within(seconds: float, action: Callable[[], T]) -> T:
    """Run a call that cannot be interrupted, and raise TimeoutError if it does not return in time."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="hf_ddp_ext-bounded", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # some versions of Python start no thread at exit
        return action()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()
