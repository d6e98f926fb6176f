"""Signals: SIGTERM as a request to save and stop, Ctrl-C, and interrupting a trial that has timed out."""

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType

PREEMPTED_EXIT_CODE = 143
_INTERRUPT_SIGNAL = getattr(signal, "SIGRTMIN", 0) and getattr(signal, "SIGRTMIN", 0) + 8
_QUIET = "hf_ddp_ext_is_quiet"


class Preempted(SystemExit):
    """Raised on all ranks together when a SIGTERM has been acted on."""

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
    handlers = _handler_count(owner)
    handlers.value += 1
    try:
        yield
    finally:
        handlers.value -= 1
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


@contextmanager
def interruptible(handler: Callable[[], None]) -> Iterator[None]:
    """Let `interrupt` run `handler` in this thread, even while it sleeps or waits for a lock or a socket."""
    if not _INTERRUPT_SIGNAL or threading.current_thread() is not threading.main_thread():
        yield
        return
    # The handler stays in place afterwards, disarmed, because a late signal would otherwise end the process.
    signal.signal(_INTERRUPT_SIGNAL, lambda number, frame: handler())
    try:
        yield
    finally:
        signal.signal(_INTERRUPT_SIGNAL, lambda number, frame: None)


def interrupt(thread_id: int) -> None:
    """Interrupt a thread. Without a signal for it, it gets a TimeoutError when it next runs Python code."""
    if _INTERRUPT_SIGNAL and thread_id == threading.main_thread().ident:
        signal.pthread_kill(thread_id, _INTERRUPT_SIGNAL)
    else:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(TimeoutError))


def hide_traceback(error: BaseException) -> None:
    """If this very error ends the script, leave it to the report. After Ctrl-C, every rank's traceback is noise."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], value: BaseException, traceback: TracebackType | None) -> None:
        if not hasattr(value, _QUIET):
            previous(kind, value, traceback)

    setattr(error, _QUIET, True)
    sys.excepthook = hook


@functools.cache
def _handler_count(rank_pid: int) -> ctypes.c_int:
    """Return a counter that workers can read, which is above zero while their rank would save on SIGTERM."""
    return multiprocessing.RawValue(ctypes.c_int, 0)


class OutliveSigterm:
    """A `worker_init_fn`. Schedulers signal every process of a job, but the last step still needs its workers.

    It sets a handler and blocks nothing, because a blocked signal would be inherited by the worker's subprocesses.
    """

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then, self._handlers = then, _handler_count(os.getpid())

    def __call__(self, worker_id: int) -> None:
        if sys.platform != "win32":
            # Python runs a handler only between bytecodes, so a thread reads the signal from a pipe instead.
            reader, writer = os.pipe()
            os.set_blocking(writer, False)
            signal.set_wakeup_fd(writer)
            signal.signal(signal.SIGTERM, lambda number, frame: None)
            threading.Thread(target=self._exit_unless_needed, args=[reader], daemon=True).start()
            os.register_at_fork(after_in_child=_restore_default)
        if self._then:
            self._then(worker_id)

    def _exit_unless_needed(self, reader: int) -> None:
        while os.read(reader, 1)[0] != signal.SIGTERM or self._handlers.value:
            pass
        os._exit(0)


def _restore_default() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
