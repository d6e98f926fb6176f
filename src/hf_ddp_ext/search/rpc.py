"""Requests to the coordinator and its answers. They go through the store, or in one process straight to it.

They are pickles, so the store must have a secret. It then returns only what a rank of this job has written.
"""

import pickle
import threading
from collections.abc import Callable
from typing import Any, Protocol

from hf_ddp_ext.distributed.store import Store, pauses
from hf_ddp_ext.errors import Preempted
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.search.messages import StudyCall, TrialCall

Handler = Callable[[object], object]


class Caller(Protocol):
    """Any way to the coordinator. A sweep's trial has one through its agent."""

    def call(self, request: object) -> Any: ...


class Client:
    """One rank's way to the coordinator."""

    def __init__(self, store: Store, job: Job, direct: Handler | None) -> None:
        assert store.secret
        self._store = store
        self._job = job
        self._direct = direct

    def call(self, request: object) -> Any:
        """Raise what the coordinator raised, or RankFailure if this rank's group fails meanwhile. Not collective."""
        if self._direct:
            with self._job.waiting("the study", [0], patient=True):
                return self._direct(request)
        try:
            data = pickled(request)
        except Exception as error:
            what = f"{request.name}{request.args!r:.200}" if isinstance(request, TrialCall | StudyCall) else "a result"
            raise TypeError(
                f"{what} cannot be sent to the other ranks, because it does not survive pickling ({error!r}). Use "
                "numbers, text or other plain values; for a choice between objects, choose a name and look it up."
            ) from error
        with self._job.waiting("the study", [0], patient=True):
            ticket = _post(self._store, data)
            for _ in pauses():
                if answer := self._store.peek(f"answer/{ticket}", remove=True):
                    break
                self._job.check()
                if self._job.is_draining:  # rank 0 may be the one that died
                    raise Preempted
        value, failure = pickle.loads(answer)
        if failure is not None:
            raise failure
        return value


class Server:
    """A thread on rank 0 that answers all ranks' requests, one at a time."""

    def __init__(self, store: Store, handler: Handler) -> None:
        assert store.secret
        self._store = store
        self._handler = handler
        self._thread = threading.Thread(target=self._serve, name="hf_ddp_ext-study", daemon=True)
        self._thread.start()

    def close(self) -> None:
        _post(self._store, b"")
        self._thread.join()

    def _serve(self) -> None:
        store = self._store.reconnect()
        ticket = 1
        while data := store.take(f"request/{ticket}"):
            store.set(f"answer/{ticket}", self._answer(data))
            ticket += 1

    def _answer(self, data: bytes) -> bytes:
        value = failure = None
        try:
            value = self._handler(pickle.loads(data))
        except Exception as error:
            failure = error
        try:
            return pickled((value, failure))
        except Exception as error:
            text = f"{type(failure).__name__}: {failure}" if failure else f"The answer cannot be pickled: {error!r}"
            return pickle.dumps((None, RuntimeError(text)))


def pickled(value: object) -> bytes:
    """Pickle a value, and make sure that it can be read back."""
    data = pickle.dumps(value)
    pickle.loads(data)
    return data


def _post(store: Store, data: bytes) -> int:
    ticket = store.add("tickets")
    store.set(f"request/{ticket}", data)
    return ticket
