"""Signals: SIGTERM as a request to save and stop, Ctrl-C, and interrupting a trial that has timed out."""

import ctypes
import functools
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType

from hf_ddp_ext.distributed.store import pauses

_INTERRUPT_SIGNAL: int = signal.SIGRTMIN + 8 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGURG", 0)
_TICK_S = 0.2
_HANDLER_PATIENCE_S = 0.5
_QUIET = "hf_ddp_ext_is_quiet"
_wakeup_fds: list[int] = []


@contextmanager
def on_sigterm(action: Callable[[], None], tick: Callable[[], None]) -> Iterator[None]:
    """Run `action`, and then the user's own handler. Only the main thread can have handlers.

    Python runs no handler while that thread is in native code, such as a collective, so a second thread runs `action`
    then. It also calls `tick` several times a second, except while the user's handler runs.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner = os.getpid()
    previous = signal.getsignal(signal.SIGTERM)
    was_handled = in_users_handler = False

    def listen(numbers: bytes) -> None:
        nonlocal was_handled
        if signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is handle:  # the user may have replaced it
            if not any(was_handled for _ in pauses(limit=_HANDLER_PATIENCE_S)):
                action()
            was_handled = False
        if not in_users_handler:
            tick()

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal was_handled, in_users_handler
        if os.getpid() == owner:
            was_handled = True
            action()
        elif not callable(previous):  # a forked child, which should end as it would without us
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if callable(previous):
            in_users_handler = True
            try:
                previous(number, frame)
            finally:
                in_users_handler = False

    signal.signal(signal.SIGTERM, handle)
    handlers = _handler_count(owner)
    handlers.value += 1
    try:
        with _listening(listen):
            yield
    finally:
        handlers.value -= 1
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


@contextmanager
def _listening(listen: Callable[[bytes], None]) -> Iterator[None]:
    """Call `listen` in a thread with the numbers of the signals that arrive, and at each tick with none."""
    reader, writer = socket.socketpair()
    reader.settimeout(_TICK_S)
    writer.setblocking(False)
    is_over = threading.Event()

    def run() -> None:
        while not is_over.is_set():
            numbers = b""
            with suppress(OSError):
                numbers = reader.recv(64).replace(b"\0", b"")
                if numbers and previous != -1:  # an event loop's
                    os.write(previous, numbers)
            listen(numbers)

    _keep_children_apart()
    previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    _wakeup_fds.append(writer.fileno())
    thread = threading.Thread(target=run, name="hf_ddp_ext-signals", daemon=True)
    with reader, writer:
        try:
            thread.start()
            yield
        finally:
            if _wakeup_fds:  # a forked child has given it up
                if (current := signal.set_wakeup_fd(previous)) != _wakeup_fds.pop():
                    signal.set_wakeup_fd(current)
                is_over.set()
                writer.send(b"\0")
                thread.join()


@functools.cache
def _keep_children_apart() -> None:
    """A forked child inherits the wake-up socket, so a SIGTERM for the child would count as one for its rank."""
    if sys.platform == "win32":
        return
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] if _wakeup_fds else [])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        if _wakeup_fds:
            signal.set_wakeup_fd(-1)
            _wakeup_fds.clear()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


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


def interrupt(thread_id: int, error: type[BaseException]) -> None:
    """Interrupt a thread. Without a signal for it, it gets `error` when it next runs Python code."""
    if _INTERRUPT_SIGNAL and thread_id == threading.main_thread().ident:
        signal.pthread_kill(thread_id, _INTERRUPT_SIGNAL)
    else:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(error))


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
        self._then = then
        self._handlers = _handler_count(os.getpid())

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
