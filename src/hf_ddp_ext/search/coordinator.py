"""The coordinator, on rank 0. It owns the study, hands trials to groups through `ask`, and records them by `tell`."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.trial import TrialState

from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.monitor.status import Status
from hf_ddp_ext.search import choices, compat, storage
from hf_ddp_ext.search.describe import best_trials
from hf_ddp_ext.search.messages import Folder, NextTrial, Order, Outcome, Request, StudyCall
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.progress import Progress
from hf_ddp_ext.search.recovery import TrialRecovery, record_of
from hf_ddp_ext.search.served_trial import ServedTrial

FREEING_LIMIT_S = 30.0
"""How long a trial that has timed out gets to stop, before the job ends so that its launcher can restart it."""


@dataclass
class _Running:
    """A trial that a group is working on."""

    served: ServedTrial
    order: Order
    members: list[int]
    timer: threading.Timer | None = None


class Coordinator:
    """There is one sampler, one pruner and one set of Optuna callbacks, and one thread at a time is inside them."""

    def __init__(self, study: optuna.Study, options: Options, job: Job, as_lines: bool) -> None:
        self.study, self._options, self._job = study, options, job
        self.failure: Report | None = None
        self.error: BaseException | None = None
        """The failure's exception, if the study's own code raised it."""
        self.preempted = self._stopped = False
        self.choices: dict[str, list[object]] = {}
        self._started, self._began = 0, time.monotonic()
        self._running: dict[str, _Running] = {}
        self._removed: dict[str, set[Folder]] = {}
        self._lock = threading.RLock()
        self.recovery = TrialRecovery(study)
        self.recovery.open(job.progress)
        room = None if options.max_trials is None else max(0, options.max_trials - self.recovery.counted())
        total = min((limit for limit in (options.n_trials, room) if limit is not None), default=None)
        self._progress = Progress(total, options.timeout, as_lines)
        self.recovery.outlook = self._progress.outlook

    def stop(self) -> None:
        """Stand in for `study.stop`, which works only inside `study.optimize`. Grids end by calling it too."""
        self._stopped = True

    def close(self) -> None:
        with self._lock, suppress(Exception):  # the storage may be the reason for closing
            for group in list(self._running):
                self._settle(group, Outcome("preempted"), "the job was stopped")
        self.recovery.close()
        self._progress.close()

    def handle(self, request: Request) -> object:
        if isinstance(request, NextTrial):
            with self._lock:
                return self._next_trial(request)
        with self._lock, storage.naming_faults(self.study):
            if isinstance(request, StudyCall):
                part = getattr(self.study, request.name)
                return part(*request.args, **request.kwargs) if callable(part) else part
            for running in self._running.values():
                if running.served.trial.number == request.number:
                    self._progress.hear(request)
                    return running.served.answer(request)
            raise RuntimeError(f"Trial {request.number} has ended, and can no longer be asked.")

    def _next_trial(self, request: NextTrial) -> Order | None:
        try:
            with storage.naming_faults(self.study):
                if running := self._running.get(request.group):
                    if request.outcome is None or request.outcome.key != running.order.key:
                        return running.order  # the group was disturbed while it waited for this answer
                    self._settle(request.group, request.outcome)
                return self._start(request) if self._may_start() else None
        except BaseException as error:
            place = Status(0, phase="the study (its storage, sampler or callbacks)")
            self._fail(Report.of_exception(place, error), error)
            return None

    def _may_start(self) -> bool:
        options = self._options
        if not self._stopped and self.recovery.was_asked_to_stop():
            logger.info("`hf-ddp study stop` was run. The running trials will finish, and no new one starts.")
            self.stop()
        out_of_time = options.timeout is not None and time.monotonic() - self._began >= options.timeout
        if self._stopped or self.failure or self.preempted or out_of_time or self._started == options.n_trials:
            return False
        self.recovery.look_for_dead_jobs()
        if options.max_trials is not None and self.recovery.counted() >= options.max_trials:
            return False
        if compat.grid_is_taken(self.study):
            return False
        self.preempted = self._job.preempted
        return not self.preempted

    def _start(self, request: NextTrial) -> Order:
        trial, record = self.recovery.ask()
        self._started += 1
        removed = self._removed.setdefault(request.group, set())
        losers = [folder for folder in self.losers() if folder not in removed]
        removed.update(losers)
        order = Order(
            trial.number,
            f"{record['job']}.{trial.number}",
            [direction.name.lower() for direction in self.study.directions],
            record["token"],
            **{key: record[key] for key in ("folders", "strangers", "reported") if key in record},
            scales_steps=self.recovery.scales_steps,
            losers=losers,
        )
        running = _Running(ServedTrial(trial, self.recovery, self.choices), order, request.members)
        self._running[request.group] = running
        if self._options.trial_timeout:
            self._after(running, self._options.trial_timeout, self._time_out, request.group)
        return order

    def _settle(self, group: str, outcome: Outcome, why: str = "preempted (SIGTERM)") -> None:
        """Record a trial as complete, pruned, failed or interrupted. A failure that is not caught ends the search."""
        running = self._running.pop(group)
        trial, report, attrs = running.served.trial, outcome.report, {}
        if running.timer:
            running.timer.cancel()
        state, values = TrialState.FAIL, None
        is_others_fault = report is not None and (report == self.failure or report.is_interrupt)
        if report and report.verdict == "raise":
            self._fail(report)
        if outcome.end == "preempted" or is_others_fault:
            self.preempted |= outcome.end == "preempted"
            attrs["failure"] = (
                f"Interrupted: {report.cause if report else why}. It runs again when the study is resumed."
            )
            self.recovery.note(trial, replaced=True)
        elif report:
            attrs |= {"failure": report.cause, "failed_rank": report.rank, "traceback": report.traceback}  # type: ignore[dict-item]
        elif outcome.end == "pruned":
            state = TrialState.PRUNED
        elif problem := self._problem_with(outcome.values):
            attrs["failure"] = problem
        else:
            state, values = TrialState.COMPLETE, outcome.values
            if outcome.best_checkpoint:
                self.recovery.note(trial, best=list(outcome.best_checkpoint))
        compat.set_attrs(
            self.study, trial, ({"metrics": _for_json(outcome.metrics)} if outcome.metrics else {}) | attrs, {}
        )
        ended = self.study.tell(trial, values, state)  # type: ignore[arg-type]
        if record_of(ended).get("replaced"):
            self.recovery.queue_again(ended)
        else:
            self._progress.advance(self.study, ended)
        for callback in self._options.callbacks or ():
            callback(self.study, ended)

    def _problem_with(self, values: list[float] | str) -> str | None:
        wanted = len(self.study.directions)
        if isinstance(values, list) and len(values) == wanted and not any(map(math.isnan, values)):
            return None
        shown = values[0] if isinstance(values, list) and len(values) == 1 else values
        return f"The objective was {shown}, for {wanted} direction(s)."

    def _fail(self, report: Report, error: BaseException | None = None) -> None:
        """End the search, and the trials that other groups are running."""
        if self.failure is None:
            self.failure, self.error = report, error
            for group, running in self._running.items():
                self._job.cancel_trial(group, running.order.key, report)

    # Trials that run too long, and deaths.

    def _after(self, running: _Running, seconds: float, action: Callable[[str, _Running], None], group: str) -> None:
        running.timer = threading.Timer(seconds, action, [group, running])
        running.timer.name, running.timer.daemon = "hf_ddp_ext-trial-timeout", True
        running.timer.start()

    def _timeout_report(self, running: _Running) -> Report:
        number, seconds = running.served.trial.number, self._options.trial_timeout
        error = TimeoutError(f"Trial {number} was still running after trial_timeout={seconds:g} s.")
        report = Report.of_exception(Status(running.members[0], trial=number), error)
        report.cause, report.remedy, report.verdict = str(error), "Raise trial_timeout if it is only slow.", "timeout"
        return report

    def _time_out(self, group: str, running: _Running) -> None:
        with self._lock:
            if self._running.get(group) is running:
                report = self._timeout_report(running)
                self.recovery.note(running.served.trial, given_up=report.cause)
                self._job.cancel_trial(group, running.order.key, report)
                self._after(running, FREEING_LIMIT_S, self._give_up_on_ranks, group)

    def _give_up_on_ranks(self, group: str, running: _Running) -> None:
        if self._running.get(group) is running:
            report = self._timeout_report(running)
            report.kind, report.frozen = "hang", [rank for rank in running.members if rank != self._job.rank]
            report.cause += f" Its ranks could not be freed within {FREEING_LIMIT_S:g} s."
            report.remedy = "Start the job again, or use --max-restarts: the search goes on without that trial."
            self._job.end(report)

    def spare_trials_without(self, rank: int) -> None:
        """The job is ending because of `rank`. Note that the other groups' trials are not to blame."""
        for running in list(self._running.values()):
            if rank not in running.members:
                self.recovery.note(running.served.trial, spared=True)

    def losers(self) -> list[Folder]:
        """Return the folders of finished trials whose checkpoints nothing needs any more."""
        if self._options.keep_checkpoints == "all":
            return []
        winners = {trial.number for trial in best_trials(self.study)}
        needed: set[str] = set()
        finished: dict[Folder, None] = {}
        for trial in self.study.get_trials(deepcopy=False):
            record = record_of(trial)
            names = record.get("folders", ())
            if trial.number in winners or not trial.state.is_finished():
                needed.update(names)
            else:
                roots = record.get("roots") or [None]
                finished |= {Folder(name, record.get("token"), root): None for name in names for root in roots}
        return [folder for folder in finished if folder.name not in needed]


def best_runs(study: optuna.Study, known_choices: Mapping[str, list[object]]) -> list[dict[str, Any]]:
    """Describe the best trials as `BestRun` does. A choice that a storage has turned into a list is a tuple again."""

    def original(name: str, value: object) -> object:
        index = choices.position(known_choices.get(name, ()), value)
        return value if index is None else known_choices[name][index]

    return [
        {
            "run_id": str(trial.number),
            "objective": trial.values if len(study.directions) > 1 else trial.value,
            "hyperparameters": {name: original(name, value) for name, value in trial.params.items()},
        }
        for trial in best_trials(study)
    ]


def why_none_succeeded(study: optuna.Study) -> str:
    causes: dict[str, list[int]] = {}
    for trial in study.get_trials(deepcopy=False):
        cause = trial.user_attrs.get("failure") if trial.state == TrialState.FAIL else None
        causes.setdefault(cause or trial.state.name.lower(), []).append(trial.number)
    lines = [f"\n  trial {', '.join(map(str, numbers))}: {cause}" for cause, numbers in list(causes.items())[:10]]
    return "No trial succeeded." + ("".join(lines) or " None ran: check n_trials, max_trials and timeout.")


def _for_json(metrics: Mapping[str, object]) -> dict[str, object]:
    def plain(value: object) -> object:
        return value if isinstance(value, int | float) and math.isfinite(value) else str(value)

    return {name: plain(value) for name, value in metrics.items()}
