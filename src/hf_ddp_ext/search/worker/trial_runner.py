"""Calling an objective for one trial, and bringing its ranks back in step however it ends."""

from collections.abc import Callable

import optuna
import torch

from hf_ddp_ext.errors import Preempted, SearchRefused, StorageError
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.report import is_disk_full
from hf_ddp_ext.search import compat, goals
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.messages import TrialEnd
from hf_ddp_ext.search.worker.active_trial import ActiveTrial, PrunedTogether

Objective = Callable[[ActiveTrial], object]


class TrialRunner:
    """Runs one group's trials. `catch` has the exceptions that fail a trial without ending the search."""

    def __init__(self, job: Job, objective: Objective, catch: tuple[type[BaseException], ...]) -> None:
        self._job = job
        self._objective = objective
        self._catch = catch
        self.error: BaseException | None = None
        """The first error that this rank has raised and that ends the search."""

    def run(self, active: ActiveTrial) -> TrialEnd:
        """Collective within the group, and safe whatever fails where."""
        job = self._job
        job.position.step = None
        compat.make_room_to_compile()
        try:
            with active.activated():
                try:
                    with job.trial(active.trial.number, active.order.key, self._verdict):
                        outcome = self._attempt(active)
                        job.group.barrier("the end of a trial")  # until all are here, any rank may still fail
                except (Exception, KeyboardInterrupt) as error:
                    outcome = self._failed(active, error)
        finally:
            job.position.trial = job.position.step = None
        job.position.mark("the search, between trials")
        outcome.metrics = active.metrics
        outcome.progress = active.progress
        outcome.key = active.order.key
        return outcome

    def _attempt(self, active: ActiveTrial) -> TrialEnd:
        try:
            self._job.group.connect("the start of a trial")
            self._job.position.mark("the objective")
            with self._job.interrupts.objective():
                result = self._objective(active)
        except PrunedTogether:
            return TrialEnd("paused" if active.has_paused else "pruned")
        except Preempted:
            return TrialEnd("preempted")
        if active.has_paused:
            return TrialEnd("paused")
        values = _as_values(result)
        if active.wants_goal and isinstance(values, list) and values:
            first = result[0] if isinstance(result, list | tuple) else result
            active.tell_goal(goals.of_value(first, active.evaluations()) if len(values) == 1 else Goal())
        return TrialEnd("complete", values, best_checkpoint=active.best_checkpoint)

    def _verdict(self, error: BaseException) -> str:
        if isinstance(error, optuna.TrialPruned):
            return "pruned"
        return "caught" if isinstance(error, self._catch) and not ends_search(error) and _device_works() else "raise"

    def _failed(self, active: ActiveTrial, error: BaseException) -> TrialEnd:
        report = self._job.fail(error, self._verdict(error))
        self._job.group.recover()
        if report.verdict == "raise":
            self.error = self.error or error
        if report.verdict == "preempted":
            return TrialEnd("preempted")
        if report.verdict == "pruned":
            return TrialEnd("paused" if active.has_paused else "pruned")
        return TrialEnd("failed", report=report)


def ends_search(error: BaseException) -> bool:
    """Tell whether the next trial would only fail in the same way, whatever `catch` says."""
    return isinstance(error, SearchRefused | StorageError) or is_disk_full(error)


def _as_values(result: object) -> list[float] | str:
    try:
        return [float(each) for each in (result if isinstance(result, list | tuple) else [result])]  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        return f"{result!r:.200}"


def _device_works() -> bool:
    """After a device-side assert every CUDA call fails, and only a new process can go on."""
    try:
        if torch.cuda.is_initialized():
            torch.ones(1, device="cuda").add_(1)
    except torch.OutOfMemoryError:
        return True
    except RuntimeError:
        return False
    return True
