"""An agent's side of a run: start the child, pass its requests on, and agree with the other agents on how it ended."""

import json
import os
import signal
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from hf_ddp_ext import masking
from hf_ddp_ext.distributed import store
from hf_ddp_ext.errors import PREEMPTED_EXIT_CODE, Preempted, RankFailure
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import Report, sentence
from hf_ddp_ext.runner.agent import environment
from hf_ddp_ext.runner.agent.environment import Seat
from hf_ddp_ext.runner.agent.processes import Child, Starter
from hf_ddp_ext.runner.child import entry
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.task import ChildResult, ChildTask, FinalRun, Surroundings, TrialRun, Waiting
from hf_ddp_ext.runner.undo import restoring
from hf_ddp_ext.search.rpc import Caller

_POLL_S = 0.05
_GRACE_S = 3.0
"""How long a child gets to exit once it has given its result, or another rank has failed."""
_TAIL_BYTES = 6000
_REMIND_AFTER_S = 120.0


class Agent:
    """Runs one child at a time. Building it is collective over the job, and `close` must follow."""

    def __init__(self, job: Job, scripts: Sequence[Script], parallel: int | None) -> None:
        self._job = job
        self._starter = Starter(scripts)
        self._is_launched = "WORLD_SIZE" in os.environ
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._project = restoring.home_of_list()
        self._command = job.group.broadcast_object("the command's name", uuid.uuid4().hex)
        restoring.put_back(self._project, self._command)  # what a command that was killed has left
        self.seats = job.group.all_gather_object("the places of the agents", Seat.own(parallel))

    def run(
        self, task: ChildTask, members: Sequence[int], caller: Caller | None = None, limit: float | None = None
    ) -> ChildResult:
        """Collective over the present group, of which `members` run the task. All get the same result.

        It is that of the first member, or the first failure. `caller` answers the child's requests.
        """
        while (result := self._run_once(task, members, caller, limit)).end == "restart":
            self._starter.restart(result.early_variables, result.cannot_fork)
        return result

    def _run_once(
        self, task: ChildTask, members: Sequence[int], caller: Caller | None, limit: float | None
    ) -> ChildResult:
        job = self._job
        group = job.group
        seats = [self.seats[rank] for rank in members]
        own = None
        with job.call("the script"), ExitStack() as undoing, ExitStack() as stack:
            # accelerate would wrap even one rank in DDP, and vLLM would wait for a launcher's store.
            is_a_job = self._is_launched and (len(members) > 1 or task.needs_launcher)
            server = store.serve(0, environment.spans_hosts(seats)) if is_a_job and job.rank == members[0] else None
            offer = (server and server.port, uuid.uuid4().hex)
            port, name = group.broadcast_object("the script's port", offer, group.members.index(members[0]))
            keys = job.store.under(f"script/{name}")
            if job.rank in members:
                rank = members.index(job.rank)
                devices = environment.devices_for(seats, rank) if len(members) < job.size else {}
                error_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "report.json")
                variables = environment.without_launcher(os.environ) | task.variables | devices
                variables |= environment.variables_for(seats, rank, port) if port else {}
                variables["TORCHELASTIC_ERROR_FILE"] = str(error_file)
                keep_in = None if isinstance(task.kind, FinalRun) else task.folder
                writer = undoing.enter_context(restoring.running(self._project, self._command, name, keep_in))
                job.position.mark("starting the script")
                process = self._starter.start(task, Surroundings(variables, devices, writer))
                stack.callback(process.end)
                job.position.mark("the script")
                own = _Watch(job, task, rank, process, keys, error_file, self._launcher).follow(caller, limit)
            stack.close()
            group.barrier("the end of the script")  # until then, a rank may still read what another has written
            job.position.mark("putting the user's files back")
            undoing.close()
            results = [each for each in group.all_gather_object("the script's result", own) if each]
            failure = keys.peek("failure", Report) or keys.peek("consequence", Report)
        return _agreed(results, Report(**failure) if failure else None)

    def close(self) -> None:
        self._starter.close()
        restoring.put_back(self._project, self._command)  # Ctrl-C may have interrupted that


def _agreed(results: list[ChildResult], failure: Report | None) -> ChildResult:
    """Return the group's result. A restart or a SIGTERM on one rank counts before the failures that it causes."""
    for end in ("restart", "preempted"):
        if result := next((each for each in results if each.end == end), None):
            return result
    return ChildResult("failed", report=failure, progress=results[0].progress) if failure else results[0]


def _last_lines(log: Path) -> str:
    """Return the end of a log, with only the last state of each progress bar."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in file.read().decode(errors="replace").split("\n")]
        return masking.mask("\n".join(line for line in lines if line.strip(" ^~")))
    return ""


class _Watch:
    """Follows one child until it has exited, or must be ended."""

    def __init__(
        self,
        job: Job,
        task: ChildTask,
        rank: int,
        process: Child,
        keys: store.Store,
        error_file: Path,
        launcher: int | None,
    ) -> None:
        self._job = job
        self._child = process
        self._keys = keys
        self._error_file = error_file
        self._launcher = launcher
        self._log = entry.log_of(task, rank)
        self._is_trial = isinstance(task.kind, TrialRun)
        self._place = Status(rank, trial=job.position.trial, phase="the script")
        self._result: ChildResult | None = None
        self._began = self._looked_at = time.monotonic()
        self._deadline = float("inf")
        self._has_signalled = False
        self._has_reminded = False
        self._has_only_exited = False

    def follow(self, caller: Caller | None, limit: float | None) -> ChildResult:
        """Raise what `job.check` raises, as when the trial is cancelled."""
        while time.monotonic() < self._deadline:
            is_alive = self._child.process.is_alive()
            if not (self._serve(caller) or is_alive):
                break
            self._job.check()
            self._job.progress()
            self._pass_on_sigterm()
            if time.monotonic() - self._looked_at > 10 * _POLL_S:
                self._look_around(limit)
        result = self._result or self._without_result()
        self._announce(result)
        return result

    def _serve(self, caller: Caller | None) -> bool:
        """Handle one message, if there is one soon."""
        connection = self._child.connection
        try:
            if not connection.poll(_POLL_S):
                return False
            message = connection.recv()
        except (EOFError, OSError):
            self._child.process.join(_POLL_S)
            return False
        if isinstance(message, ChildResult):
            self._result = message
            self._announce(message)
            self._end_soon()
            return True
        if isinstance(message, Waiting):
            run = f"Trial {self._place.trial}" if self._is_trial else "The script"
            logger.warning(f"{run}, {self._place.who}: {message.text}")
            return True
        assert caller is not None
        answer: tuple[object, BaseException | None]
        try:
            answer = (caller.call(message), None)
        except RankFailure:
            raise
        except (Exception, Preempted) as error:
            answer = (None, error)
        with suppress(OSError):
            connection.send(answer)
        return True

    def _announce(self, result: ChildResult) -> None:
        if result.report:
            report = result.report
            # A refusal of ours says all that there is to say.
            report.traceback = "" if report.verdict == "raise" else _last_lines(self._log)
            is_cause = report.rank == self._place.rank and not self._has_only_exited
            self._keys.claim("failure" if is_cause else "consequence", asdict(report), Report)
        if result.end in ("failed", "restart"):
            self._keys.set("over", True)

    def _end_soon(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _GRACE_S)

    def _pass_on_sigterm(self) -> None:
        if self._job.preempted and not self._has_signalled:
            self._has_signalled = True
            self._child.process.terminate()

    def _look_around(self, limit: float | None) -> None:
        self._looked_at = time.monotonic()
        self._child.note_descendants()
        if self._keys.peek("over", bool):
            self._end_soon()
        if self._launcher and os.getppid() != self._launcher:
            remedy = "Run the same command to go on."
            self._job.end(Report.about(self._place, "vanished", "The sweep's launcher is gone.", remedy))
        waited = self._looked_at - self._began
        if limit is not None and waited > limit and not self._result:
            self._result = self._failure(
                f"was still running after {limit:.0f} s, which is all that --timeout or --trial-timeout allows"
            )
            self._deadline = 0
        elif waited > _REMIND_AFTER_S and not (self._is_trial or self._has_reminded or self._place.rank):
            self._has_reminded = True
            logger.info(f"The script has been running for {waited:.0f} s. Its output is in {self._log}.")

    def _without_result(self) -> ChildResult:
        code = self._child.process.exitcode
        if code in (PREEMPTED_EXIT_CODE, -signal.SIGTERM):
            # Slurm signals all processes, and this agent may not have heard of it yet.
            any(self._job.preempted for _ in store.pauses(limit=1))
        if self._job.preempted:
            return ChildResult("preempted")
        if code is None or code >= 0:
            self._has_only_exited = True
            return self._failure(f"exited with code {code}")
        hint = ", as happens when the host runs out of memory" if code == -9 else ""
        return self._failure(f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}")

    def _failure(self, how: str) -> ChildResult:
        """Return the result of a child that gave none. If our monitor has ended it, its report has the cause."""
        cause = f"{sentence(self._place.who)} {how}."
        with suppress(OSError, ValueError, KeyError):
            told = json.loads(self._error_file.read_text(encoding="utf-8"))["message"]
            if told["extraInfo"].get("is_cause", True):  # torch's own `record` writes such files too
                cause = told["message"].partition("\n")[0]
                self._has_only_exited = False
        report = Report.about(self._place, "vanished", cause, f"Its output is in {self._log}.")
        report.verdict = "caught"
        return ChildResult("failed", report=report)
