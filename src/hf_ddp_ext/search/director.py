"""Rank 0's threads that run the study, one for each group of ranks.

Each calls `study.optimize` with an objective that hands the trial to its group and answers that group's questions.
There is one sampler, one pruner and one set of Optuna callbacks, and only one thread at a time is inside Optuna.
"""

import math
import threading
import time
from contextlib import suppress
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search import optuna_internals as internals
from hf_ddp_ext.search.ledger import Ledger, record_of
from hf_ddp_ext.search.line import Listener, Request, post
from hf_ddp_ext.search.options import Options
from hf_ddp_ext.search.progress import Progress
from hf_ddp_ext.search.served_trial import ServedTrial
from hf_ddp_ext.sync.store import Store
from hf_ddp_ext.watch.job import Job
from hf_ddp_ext.watch.report import Report
from hf_ddp_ext.watch.status import Status


class TrialFailed(Exception):
    """A trial failed on one of its ranks. The director decides whether the search goes on."""


class _RankTraceback(Exception):
    pass


class Director:
    def __init__(self, study: optuna.Study, options: Options, job: Job, lines: list[Store], as_lines: bool) -> None:
        self.study, self.options, self.job, self._lines = study, options, job, lines
        self.failure: Report | None = None
        self.error: BaseException | None = None
        """The failure's exception, if it was raised in one of these threads."""
        self.preempted = False
        self._stopped = False
        self._started, self._began = 0, time.monotonic()
        self.busy: dict[int, str] = {}
        self.lock = threading.Lock()
        self.ledger = Ledger(study)
        self.ledger.open(job.progress)
        room = None if options.max_trials is None else max(0, options.max_trials - self.ledger.counted())
        total = min((limit for limit in (options.n_trials, room) if limit is not None), default=None)
        self.progress = Progress(total, options.timeout, as_lines)
        self._threads = [
            threading.Thread(target=_Desk(self, index, Listener(line)).run, name="hf_ddp_ext-study", daemon=True)
            for index, line in enumerate(lines)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Stands in for `study.stop`, which works only in the thread that called `optimize`."""
        self._stopped = True

    def close(self) -> None:
        for line, thread in zip(self._lines, self._threads, strict=True):
            if thread.is_alive():
                post(line, "quit", [])
        for thread in self._threads:
            thread.join()
        self.ledger.close()
        self.progress.close()

    def may_start(self) -> bool:
        options = self.options
        out_of_time = options.timeout is not None and time.monotonic() - self._began >= options.timeout
        if self._stopped or self.failure or self.preempted or out_of_time or self._started == options.n_trials:
            return False
        self.ledger.before_trial()
        if options.max_trials is not None and self.ledger.counted() >= options.max_trials:
            return False
        if internals.grid_is_taken(self.study):
            return False
        self.preempted = self.job.preempted
        self._started += not self.preempted
        return not self.preempted

    def fail(self, report: Report, error: BaseException | None = None) -> None:
        """End the search, and the trials that other groups are running."""
        if self.failure is None:
            self.failure, self.error = report, error
            for group_name in self.busy.values():
                self.job.announce(report, group_name)

    def losers(self) -> list[str]:
        """The folders of finished trials whose checkpoints nothing needs any more."""
        if self.options.keep_checkpoints == "all":
            return []
        winners = {trial.number for trial in best_trials(self.study)}
        needed: set[str] = set()
        finished: set[str] = set()
        for trial in self.study.get_trials(deepcopy=False):
            keep = trial.number in winners or not trial.state.is_finished()
            (needed if keep else finished).update(record_of(trial).get("folders", ()))
        return sorted(finished - needed)


class _Desk:
    """One group's thread."""

    def __init__(self, director: Director, index: int, listener: Listener) -> None:
        self._director, self._index, self._listener = director, index, listener
        self._pending: Request | None = None
        self._removed: set[str] = set()

    def run(self) -> None:
        director = self._director
        with director.lock:
            self._serve(None)
            try:
                while self._pending and director.may_start():
                    self._one_trial()
            except BaseException as error:
                director.fail(
                    Report.of_exception(Status(0, phase="the study (its storage, sampler or callbacks)"), error), error
                )
            while self._pending:
                self._listener.answer(self._pending, None)
                self._serve(None)

    def _one_trial(self) -> None:
        director, study = self._director, self._director.study
        try:
            callbacks = [self._after, *(director.options.callbacks or ())]
            study.optimize(self._objective, n_trials=1, catch=(TrialFailed,), callbacks=callbacks)
        finally:
            director.busy.pop(self._index, None)

    def _after(self, study: optuna.Study, trial: FrozenTrial) -> None:
        if record_of(trial).get("replaced"):
            self._director.ledger.queue_again(trial)
        else:
            self._director.progress.advance(study)

    def _objective(self, trial: optuna.Trial) -> Any:
        director, study = self._director, self._director.study
        assert self._pending
        record = director.ledger.own(trial)
        losers = [folder for folder in director.losers() if folder not in self._removed]
        self._removed.update(losers)
        order = {"number": trial.number, "losers": losers, "several_objectives": len(study.directions) > 1}
        order |= {"folders": [], "strangers": [], "reported": {}} | record
        order["maximizes"] = study.directions[0] == optuna.study.StudyDirection.MAXIMIZE
        director.busy[self._index] = self._pending.arguments[0]
        self._listener.answer(self._pending, order)
        self._serve(ServedTrial(trial, director.ledger), trial.number)
        director.busy.pop(self._index)

        stopped = {"end": "interrupted", "why": "the job was stopped"}
        return self._settle(trial, self._pending.arguments[1] if self._pending else stopped)

    def _settle(self, trial: optuna.Trial, outcome: dict[str, Any]) -> Any:
        """Record how the trial ended, and return or raise what makes Optuna do the same."""
        director, study = self._director, self._director.study

        def record(**attrs: Any) -> None:
            internals.set_attrs(study, trial, attrs, {})

        if outcome.get("metrics"):
            record(metrics=_for_json(outcome["metrics"]))
        if outcome["end"] == "pruned":
            raise optuna.TrialPruned
        if outcome["end"] == "complete":
            objective, wanted = outcome["objective"], len(study.directions)
            values = objective if isinstance(objective, list) else [objective]
            if len(values) != wanted or any(map(math.isnan, values)):
                record(failure=f"The objective was {objective}, for {wanted} direction(s).")
            if outcome["checkpoint"]:
                director.ledger.note(trial, best=outcome["checkpoint"])
            return objective
        why = outcome.get("why")
        if outcome["end"] == "failed":
            report = Report(**outcome["report"])
            why, from_another_group = report.cause, report == director.failure
            if report.verdict == "raise":
                director.fail(report)
            if not from_another_group and report.error_type != "builtins:KeyboardInterrupt":
                record(failure=report.cause, failed_rank=report.rank, traceback=report.traceback)
                raise TrialFailed(report.cause) from _RankTraceback(f"\n{report.traceback}")
        director.preempted |= outcome["end"] == "preempted"
        why = f"Interrupted: {why}. It runs again when the study is resumed."
        record(failure=why)
        director.ledger.note(trial, replaced=True)
        raise TrialFailed(why)

    def _serve(self, served: ServedTrial | None, number: int | None = None) -> None:
        """Answer questions until the group asks for its next trial, which is left pending, or the search closes."""
        lock = self._director.lock
        while True:
            lock.release()
            try:
                request = self._listener.receive()
            finally:
                lock.acquire()
            if request.method in ("next", "quit"):
                self._pending = request if request.method == "next" else None
                return
            try:
                if request.method == "study":
                    name, args, kwargs = request.arguments
                    part = getattr(self._director.study, name)
                    value = part(*args, **kwargs) if callable(part) else part
                elif served and request.arguments[0] == number:
                    value = served.answer(*request.arguments[1:])
                else:
                    raise RuntimeError(f"Trial {request.arguments[0]} has ended, and can no longer be asked.")
            except Exception as error:
                self._listener.answer(request, error=error)
            else:
                self._listener.answer(request, value)


def best_trials(study: optuna.Study) -> list[FrozenTrial]:
    if len(study.directions) > 1:
        return study.best_trials
    with suppress(ValueError):
        return [study.best_trial]
    return []


def why_none_succeeded(study: optuna.Study) -> str:
    causes: dict[str, list[int]] = {}
    for trial in study.get_trials(deepcopy=False):
        cause = trial.user_attrs.get("failure") if trial.state == TrialState.FAIL else None
        causes.setdefault(cause or trial.state.name.lower(), []).append(trial.number)
    lines = [f"\n  trial {', '.join(map(str, numbers))}: {cause}" for cause, numbers in list(causes.items())[:10]]
    return "No trial succeeded." + ("".join(lines) or " None ran: check n_trials, max_trials and timeout.")


def _for_json(metrics: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value if isinstance(value, int | float) and math.isfinite(value) else str(value)

    return {name: plain(value) for name, value in metrics.items()}
