"""SIGTERM as a request to save and stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

PREEMPTED_EXIT_CODE = 143


class Preempted(SystemExit):
    def __init__(self) -> None:
        super().__init__(PREEMPTED_EXIT_CODE)


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Run `action`, and then the user's own handler. Only the main thread can have handlers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner, previous = os.getpid(), signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() == owner:
            action()
        elif not callable(previous):  # a forked child, which should end as it would without us
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(previous):
            previous(number, frame)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


class OutliveSigterm:
    """A `worker_init_fn`. Schedulers signal every process of a job, but the last step still needs its workers."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_obey_only, args=[os.getppid()], daemon=True).start()
        if self._then:
            self._then(worker_id)


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
