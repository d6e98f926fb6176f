"""The job's key-value store. It still works when the process group is broken."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hf_ddp_ext.sync import codec

# Windows builds of torch have only the older server.
USE_LIBUV = sys.platform != "win32"
_FOREVER = timedelta(days=365)
_ABSENT = b"?"


class Store:
    """Keys under a prefix, with values in our codec. Only `take` waits for another rank."""

    def __init__(self, raw: Any, prefix: str = "") -> None:
        self.raw = raw
        self._prefix = prefix

    def under(self, name: str) -> "Store":
        return Store(self.raw, f"{self._prefix}{name}/")

    def for_torch(self) -> Any:
        return dist.PrefixStore(self._prefix, self.raw)

    def reconnect(self) -> "Store":
        """The same keys over a connection of its own, since a call that blocks holds up all others."""
        server, prefix = self.raw, self._prefix
        if isinstance(server, MemoryStore):
            return self
        while isinstance(server, dist.PrefixStore):
            server = server.underlying_store
        if isinstance(server, dist.TCPStore):
            return Store(connect(server.host, server.port, 60), prefix)
        return Store(server.clone() if hasattr(server, "clone") else server, prefix)

    def set(self, key: str, value: Any) -> None:
        self.raw.set(self._prefix + key, codec.dumps(value))

    def peek(self, key: str) -> Any:
        """The value, or None. One round trip: for a missing key, compare_set answers with what it was given."""
        data = self.raw.compare_set(self._prefix + key, _ABSENT, _ABSENT)
        return None if data == _ABSENT else codec.loads(data)

    def claim(self, key: str, value: Any) -> Any:
        """Set the key unless it is set. Returns the value that won."""
        return codec.loads(self.raw.compare_set(self._prefix + key, b"", codec.dumps(value)))

    def take(self, key: str) -> Any:
        """Wait for the key without limit, and remove it. For threads whose owner ends them by setting it."""
        self.raw.wait([self._prefix + key], _FOREVER)
        value = self.peek(key)
        self.delete(key)
        return value

    def add(self, key: str, amount: int = 1) -> int:
        return int(self.raw.add(self._prefix + key, amount))

    def delete(self, key: str) -> None:
        self.raw.delete_key(self._prefix + key)


class MemoryStore:
    """What `Store` needs of torch's, for a job of one process."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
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
            self._values[key] = self._values.get(key, 0) + amount
            return int(self._values[key])

    def delete_key(self, key: str) -> None:
        with self._changed:
            self._values.pop(key, None)


def serve(port: int) -> Any:
    """Start the server, on all interfaces. Others in this process, such as torch's launcher, may share it."""
    options = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": USE_LIBUV}
    return dist.TCPStore("127.0.0.1", port, None, True, timedelta(seconds=60), **options)


def connect(host: str, port: int, timeout: float) -> Any:
    return dist.TCPStore(host, port, None, False, timedelta(seconds=timeout), use_libuv=USE_LIBUV)


def pauses(longest: float = 0.05) -> Iterator[None]:
    """For polling: quick at first, and never adding more than a tenth to the time already waited."""
    began = time.monotonic()
    while True:
        yield
        time.sleep(min(longest, max(0.0002, (time.monotonic() - began) / 10)))


def within(seconds: float, action: Callable[[], Any]) -> Any:
    """Run a call that cannot be interrupted, and raise TimeoutError if it does not return in time."""
    outcome: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcome.append((action(), None))
        except BaseException as error:
            outcome.append((None, error))

    thread = threading.Thread(target=run, name="hf_ddp_ext-bounded", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome:
        raise TimeoutError(f"no answer within {seconds:g} s")
    value, error = outcome[0]
    if error is not None:
        raise error
    return value
