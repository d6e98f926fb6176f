"""What runs in a child: become a process like any other, run the script, and say how that ended."""

import io
import logging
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
from typing import Any, NoReturn

import psutil

from hf_ddp_ext import masking
from hf_ddp_ext.errors import Preempted, RankFailure, SetupError
from hf_ddp_ext.log import waits
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.runner import compat
from hf_ddp_ext.runner.agent import preload
from hf_ddp_ext.runner.child.probe import Probe
from hf_ddp_ext.runner.child.scored_runs import Final, Trial
from hf_ddp_ext.runner.child.script_run import Run
from hf_ddp_ext.runner.task import ChildResult, ChildTask, ProbeRun, Surroundings, TrialRun, Waiting
from hf_ddp_ext.search.worker.trial_runner import ends_search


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

    def tell(self, news: Waiting) -> None:
        with self._lock:
            self._connection.send(news)


class _WaitsToAgent(logging.Handler):
    """Has the agent show a wait on the console, since the child's own output goes to a file."""

    def __init__(self, agent: _ThroughAgent) -> None:
        super().__init__()
        self._agent = agent
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # a forked worker may have inherited the connection's lock while it was held
            self._agent.tell(Waiting(record.getMessage()))


def log_of(task: ChildTask, rank: int) -> Path:
    return Path(task.folder, f"output.{rank}.log" if rank else "output.log")


def set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def main(task: ChildTask, surroundings: Surroundings, connection: Connection, lifeline: Connection) -> None:
    _die_with_agent(lifeline)
    # Without the last of these, Hydra would turn each exception into exit code 1.
    set_environment(surroundings.variables | preload.set_by_libraries | {"HYDRA_FULL_ERROR": "1"})
    rank = int(os.environ.get("RANK", 0))
    _become_a_script(log_of(task, rank))
    masking.remember_command(task.arguments)
    masking.remember(task.values)
    if compat.cuda_is_lost() or any(name in sys.modules for name in preload.hidden_by(task.script.home)):
        connection.send(ChildResult("restart", cannot_fork=True))
        return
    ending = _Ending(task, rank, connection)
    agent = _ThroughAgent(connection)
    waits.addHandler(_WaitsToAgent(agent))
    try:
        ending.run = run = _run_for(task, surroundings, agent, ending)
        result = run.execute()
    except Preempted:
        result = ChildResult("preempted")
    except BaseException as error:
        os.write(2, masking.mask(_as_python_would_show(error)).encode(errors="backslashreplace"))
        sys.last_value = error  # by this the job's exit handler knows that the rank has failed
        result = ending.failure(error)
        connection.send(result)  # the other ranks should hear of it before this one's exit handlers have run
    compat.wait_for_threads()
    ending.finish(result)


def _run_for(task: ChildTask, surroundings: Surroundings, caller: _ThroughAgent, ending: "_Ending") -> Run:
    if isinstance(task.kind, ProbeRun):
        return Probe(task, task.kind, surroundings, ending)
    if isinstance(task.kind, TrialRun):
        return Trial(task, task.kind, surroundings, caller, ending)
    return Final(task, task.kind, surroundings, ending)


class _Ending:
    """Ends the process without unwinding the script, whose `finally` blocks might save a model or catch a refusal."""

    def __init__(self, task: ChildTask, rank: int, connection: Connection) -> None:
        self._task = task
        self._rank = rank
        self._connection = connection
        self.run: Run | None = None

    def finish(self, result: ChildResult) -> NoReturn:
        if result.end != "restart":
            compat.run_exit_handlers()
        compat.flush_files()
        if self.run:
            self.run.after_exit_handlers(result)
        if result.end != "failed":
            self._connection.send(result)
        os._exit(0)

    def refuse(self, error: Exception) -> NoReturn:
        os.write(2, f"{masking.mask(str(error))}\n".encode(errors="backslashreplace"))
        self._connection.send(self.failure(error))
        os._exit(0)

    def failure(self, error: BaseException) -> ChildResult:
        if isinstance(self.run, Probe):
            error = self.run.unknown_flag(error) or error
        cause = ScriptError(f"The script called sys.exit({error.code!r}).") if isinstance(error, SystemExit) else error
        if isinstance(error, RankFailure):
            report: Report = error.report
        else:
            step = jobs.current().position.step
            report = Report.of_exception(Status(self._rank, step=step, phase="the script"), cause)
        is_ours = isinstance(error, SetupError) or ends_search(error)
        report.verdict = "raise" if is_ours else "caught"
        report.trial = self._task.kind.order.number if isinstance(self._task.kind, TrialRun) else None
        if is_ours:
            report.cause = report.message
        report.remedy = ""
        return ChildResult("failed", report=report, progress=self.run.progress if self.run else None)


def _as_python_would_show(error: BaseException) -> str:
    """Leave out the frames that lead to the script."""
    frames = error.__traceback__
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith("hf_ddp_ext."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _die_with_agent(lifeline: Connection) -> None:
    """Have this process killed when the agent ends, which closes the agent's end of the pipe."""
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
