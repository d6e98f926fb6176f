"""The private parts of multiprocessing, atexit and torch that starting and ending a child needs."""

import atexit
import os
import signal
import sys
import threading
from multiprocessing import forkserver


def stop_fork_server() -> None:
    """The next child starts a new one. A server that is still importing is killed, since it would not answer."""
    server = vars(forkserver)["_forkserver"]
    if server._forkserver_pid is not None:
        os.kill(server._forkserver_pid, signal.SIGKILL)
        server._stop()


def cuda_is_lost() -> bool:
    """Tell whether this process was forked from one that had initialised CUDA."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.cuda._is_in_bad_fork())


def finish_as_python_would() -> None:
    """Wait for the script's threads and call its exit handlers, which multiprocessing leaves out."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
