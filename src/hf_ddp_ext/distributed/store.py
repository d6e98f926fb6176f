"""The job's key-value store. It still works when the process group is broken."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from hf_ddp_ext.distributed import codec

# Windows builds of torch have only the older server.
USE_LIBUV = sys.platform != "win32"
_FOREVER = timedelta(days=365)
_ABSENT = b"?"
# The server takes at most 8 MiB in a value, so a longer one is stored in parts under a mark that counts them.
_PART_BYTES = 4 << 20
_IN_PARTS = b"parts:"

T = TypeVar("T")


class Store:
    """Keys under a prefix, with values in our codec. Only `take` waits for another rank."""

    def __init__(self, raw: "dist.Store | MemoryStore", prefix: str = "") -> None:
        self.raw = raw
        self._prefix = prefix

    def under(self, name: str) -> "Store":
        return Store(self.raw, f"{self._prefix}{name}/")

    def for_torch(self) -> dist.Store:
        assert not isinstance(self.raw, MemoryStore)
        return dist.PrefixStore(self._prefix, self.raw)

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
        server, prefix = self._server, self._prefix
        if isinstance(server, MemoryStore):
            return self
        if isinstance(server, dist.TCPStore):
            return Store(connect(server.host, server.port, 60), prefix)
        return Store(server.clone() if hasattr(server, "clone") else server, prefix)

    def set(self, key: str, value: object) -> None:
        data = codec.dumps(value)
        if len(data) > _PART_BYTES:
            starts = range(0, len(data), _PART_BYTES)
            for index, start in enumerate(starts):
                self._put(f"{key}/part/{index}", data[start : start + _PART_BYTES])
            data = _IN_PARTS + str(len(starts)).encode()
        self._put(key, data)

    def _put(self, key: str, data: bytes) -> None:
        self.raw.set(self._prefix + key, data)  # type: ignore[arg-type]

    def _get(self, key: str, expected: bytes = _ABSENT, new: bytes = _ABSENT) -> bytes:
        """Read in one round trip: for a missing key, compare_set answers with what it was given."""
        return self.raw.compare_set(self._prefix + key, expected, new)  # type: ignore[arg-type]

    def peek(self, key: str, remove: bool = False) -> Any:
        """Return the value, or None if there is none."""
        data, parts = self._get(key), []
        if data == _ABSENT:
            return None
        if data.startswith(_IN_PARTS):
            parts = [f"{key}/part/{index}" for index in range(int(data.removeprefix(_IN_PARTS)))]
            data = b"".join(map(self._get, parts))
        for each in [key, *parts] if remove else []:
            self.delete(each)
        return codec.loads(data)

    def claim(self, key: str, value: T) -> T:
        """Set the key to a small value unless it is set. Return the value that won."""
        won: T = codec.loads(self._get(key, b"", codec.dumps(value)))
        return won

    def take(self, key: str) -> Any:
        """Wait for the key without limit, and remove it. It is for threads whose owner ends them by setting it."""
        self.raw.wait([self._prefix + key], _FOREVER)
        return self.peek(key, remove=True)

    def add(self, key: str, amount: int = 1) -> int:
        return int(self.raw.add(self._prefix + key, amount))

    def delete(self, key: str) -> None:
        self.raw.delete_key(self._prefix + key)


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


def serve(port: int) -> dist.TCPStore:
    """Start the server, on all interfaces. Others in this process, such as torch's launcher, may share it."""
    options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": USE_LIBUV}
    return dist.TCPStore("127.0.0.1", port, None, True, timedelta(seconds=60), **options)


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
