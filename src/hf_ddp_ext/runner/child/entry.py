"""What runs in a child: become a process like any other, run the script, and say how that ended."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from hf_ddp_ext import masking
from hf_ddp_ext.errors import Preempted, RankFailure, SetupError
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.monitor.status import Status
from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.child import runs
from hf_ddp_ext.runner.task import Result, Task, Trial
from hf_ddp_ext.search.worker.runner import ends_search


class ScriptError(RuntimeError):
    """The script has exited with an error code."""


class _ThroughAgent:
    """The child's way to the coordinator."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()

    def call(self, request: object) -> Any:
        with self._lock:
            self._connection.send(request)
            value, error = self._connection.recv()
        if error is not None:
            raise error
        return value


def log_of(task: Task, rank: int) -> Path:
    return Path(task.log).with_suffix(f".{rank}.log") if rank else Path(task.log)


def set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def main(
    task: Task, variables: dict[str, str], loaded_with: dict[str, str], connection: Connection, lifeline: Connection
) -> None:
    """`loaded_with` has the variables of the script's own that were set when its libraries were loaded."""
    _die_with_agent(lifeline)
    set_environment(variables | {"HYDRA_FULL_ERROR": "1"})  # or Hydra would turn each exception into exit code 1
    rank = int(os.environ.get("RANK", 0))
    _become_a_script(log_of(task, rank))
    masking.remember_command(task.arguments)
    masking.remember(task.values)
    if compat.cuda_is_lost():
        connection.send(Result("restart", cannot_fork=True))
        return
    run = runs.for_task(task, _ThroughAgent(connection), loaded_with)
    result = _attempt(run, task, rank)
    if result.end == "failed":  # the other ranks should hear of it before this one's exit handlers have run
        connection.send(result)
    if result.end != "restart":
        compat.finish_as_python_would()
        _flush_files()
    if result.end != "failed":
        connection.send(result)


def _attempt(run: "runs.Run", task: Task, rank: int) -> Result:
    try:
        return run.execute()
    except Preempted:
        return Result("preempted")
    except BaseException as error:
        os.write(2, masking.mask(_as_python_would_show(error)).encode(errors="backslashreplace"))
        sys.last_value = error  # by this the job's exit handler knows that the rank has failed
        cause = ScriptError(f"The script called sys.exit({error.code!r}).") if isinstance(error, SystemExit) else error
        if isinstance(error, RankFailure):
            report: Report = error.report
        else:
            step = jobs.current().position.step
            report = Report.of_exception(Status(rank, step=step, phase="the script"), cause)
        is_ours = isinstance(error, SetupError) or ends_search(error)
        report.verdict = "raise" if is_ours else "caught"
        report.trial = task.kind.order.number if isinstance(task.kind, Trial) else None
        if is_ours and not isinstance(error, RankFailure):
            report.cause = masking.mask(str(error))
        report.remedy = run.advice(error)
        return Result("failed", report=report, progress=run.progress)


def _as_python_would_show(error: BaseException) -> str:
    """Leave out the frames that lead to the script."""
    frames = error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith("hf_ddp_ext."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _die_with_agent(lifeline: Connection) -> None:
    """The agent holds the other end of the pipe, and never writes. However it ends, the pipe closes."""
    if sys.platform != "win32":
        os.setsid()
    if sys.platform == "linux":
        import fcntl

        # The kernel then kills the whole process group, even if a stuck thread holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        if lifeline.poll():
            os.killpg(0, signal.SIGKILL)
        return

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv()
        for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
            process.kill()

    threading.Thread(target=watch, name="hf_ddp_ext-lifeline", daemon=True).start()


def _become_a_script(log: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)


def _flush_files() -> None:
    """Python would close the files that a script has left open, but multiprocessing exits without that."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with suppress(Exception):
                each.flush()
