"""Questions to the director and its answers, through the store. Each group of ranks has one line."""

from dataclasses import dataclass
from typing import Any

from hf_ddp_ext.sync import codec
from hf_ddp_ext.sync.store import Store, pauses
from hf_ddp_ext.watch.job import Job


@dataclass
class Request:
    ticket: int
    method: str
    arguments: list[Any]


class Caller:
    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job

    def ask(self, method: str, *arguments: Any) -> Any:
        """Not collective. Raises what the director raised, or RankFailure if this rank's group fails meanwhile."""
        with self._job.waiting("the study", [0], patient=True):
            ticket = post(self._store, method, list(arguments))
            for _ in pauses():
                if answer := self._store.peek(f"answer/{ticket}"):
                    break
                self._job.check()
            self._store.delete(f"answer/{ticket}")
        value, error = answer
        if error is not None:
            raise error
        return value


class Listener:
    def __init__(self, store: Store) -> None:
        self._store, self._ticket = store.reconnect(), 0

    def receive(self) -> Request:
        self._ticket += 1
        return Request(self._ticket, *self._store.take(f"request/{self._ticket}"))

    def answer(self, request: Request, value: Any = None, error: BaseException | None = None) -> None:
        try:
            self._store.set(f"answer/{request.ticket}", [value, error])
        except Exception as problem:  # it cannot be pickled
            sent = RuntimeError(f"{type(error).__name__}: {error}" if error else f"{request.method}: {problem}")
            self._store.set(f"answer/{request.ticket}", [None, sent])


def post(store: Store, method: str, arguments: list[Any]) -> int:
    codec.dumps(arguments)  # a ticket that is drawn and never posted would block the line
    ticket = store.add("tickets")
    store.set(f"request/{ticket}", [method, arguments])
    return ticket
