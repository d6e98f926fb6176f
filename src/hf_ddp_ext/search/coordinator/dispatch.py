"""The coordinator, on rank 0. It owns the study, hands trials to groups through `ask`, and records them by `tell`."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.distributed.store import Store
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.context import SearchContext
from hf_ddp_ext.search.coordinator import trial_end
from hf_ddp_ext.search.coordinator.changes import Changes, TrialDigests
from hf_ddp_ext.search.coordinator.direction import Direction
from hf_ddp_ext.search.coordinator.disposal import Disposal
from hf_ddp_ext.search.coordinator.progress import Progress
from hf_ddp_ext.search.coordinator.running_trial import RunningTrial
from hf_ddp_ext.search.coordinator.served_trial import ObjectiveTraits, ServedTrial
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.halving.scheduler import Scheduler
from hf_ddp_ext.search.halving.time_plan import TimePlan
from hf_ddp_ext.search.halving.wave import Entry
from hf_ddp_ext.search.messages import (
    AskLater,
    Finding,
    NextTrial,
    Order,
    RungReached,
    Segment,
    StudyCall,
    TrialCall,
    TrialEnd,
)
from hf_ddp_ext.search.options import Options, directions_of
from hf_ddp_ext.search.study import effects, jobs, storage
from hf_ddp_ext.search.study.folders import PausedState
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.search.study.recovery import TrialRecovery


class Coordinator:
    """There is one sampler, one pruner and one set of Optuna callbacks, and one thread at a time is inside them."""

    def __init__(
        self,
        study: optuna.Study,
        options: Options,
        context: SearchContext,
        job: Job,
        groups: list[list[int]],
        keys: Store,
        as_lines: bool,
    ) -> None:
        self.study = study
        self._options = options
        self._context = context
        self._job = job
        self._groups = groups
        self._keys = keys
        self.failure: Report | None = None
        self.error: BaseException | None = None
        """The failure's exception, if the study's own code raised it."""
        self.preempted = False
        self._stopped = False
        self._sampler_ran_out = False
        self.traits = ObjectiveTraits()
        self._own_rates: list[effects.OwnRates] = []
        self._started = 0
        self._began = time.monotonic()
        self._orders = 0
        self._changes = 0
        self._running: dict[int, RunningTrial] = {}
        self._given: dict[int, Order] = {}
        self.disposal = Disposal(study, options.keep_checkpoints == "all")
        self._lock = threading.RLock()
        self.recovery = TrialRecovery(study, adopts=options.scheduler is not None)
        self.recovery.open(job.progress)
        total = min((each for each in (self.room(), compat.left_in_grid(study)) if each is not None), default=None)
        self._progress = Progress(
            total + len(self.recovery.adopted) if total else context.total, options.timeout, as_lines, context.has_table
        )
        self.recovery.keep_lease(self._progress.outlook, self._end_trials_on_request)
        deadline = None if options.timeout is None else self._began + options.timeout
        time_plan = TimePlan(deadline, len(groups), context.trainings_after)
        self.scheduler = Scheduler(self, len(groups), time_plan, self._wake) if options.scheduler else None

    def check_study(self) -> None:
        """Refuse, before any trial, a stored study that has the wrong direction or was begun with other inputs."""
        self._direction = Direction(self.study, self._options, self._context.recognize, self._context.is_silent)
        self._inputs = Changes(self.study, self._options.allow_changes, len(self._groups))
        if self._context.digests:
            self._inputs.check(self._context.digests)

    def stop(self) -> None:
        """Stand in for `study.stop`, which works only inside `study.optimize`. Grids end by calling it too."""
        with self._lock:
            self._stopped = True

    def close(self) -> None:
        with self._lock, suppress(Exception):  # the storage may be the reason for closing
            for group in list(self._running):
                self._settle(group, TrialEnd("preempted"), "the job was stopped")
        self.recovery.close()
        self._progress.close()

    def handle(self, request: object) -> object:
        if isinstance(request, NextTrial):
            with self._lock:
                return self._next_trial(request)
        with self._lock, storage.naming_faults(self.study):
            if isinstance(request, StudyCall):
                part = getattr(self.study, request.name)
                return part(*request.args, **request.kwargs) if callable(part) else part
            if isinstance(request, RungReached):
                assert self.scheduler is not None
                return self.scheduler.reach(request)
            if isinstance(request, TrialDigests):
                return self._inputs.hear(request)
            if isinstance(request, Finding):
                self._hear(request)
                return None
            if not isinstance(request, TrialCall):
                assert self._context.serve is not None
                return self._context.serve(self.study, request)
            for running in self._running.values():
                if running.number == request.number:
                    self._progress.hear(request, running.served.trial)
                    answer = running.served.answer(request)
                    return False if request.name == "report_and_judge" and self._direction.misleads_pruner else answer
            raise RuntimeError(f"Trial {request.number} has ended, and can no longer be asked.")

    def _hear(self, finding: Finding) -> None:
        if isinstance(finding, Goal):
            self._direction.hear(finding)
        else:
            effects.refuse_same_rates(finding, self._own_rates)
            self._own_rates.append(finding)

    # Giving out trials.

    def _next_trial(self, request: NextTrial) -> Order | AskLater | None:
        group = request.group
        outcome = request.outcome
        try:
            with storage.naming_faults(self.study):
                if given := self._given.get(group):
                    if outcome is None or outcome.key != given.key:
                        return given  # another group has called for this one, or it was disturbed while it waited
                    del self._given[group]
                    if group in self._running:
                        self._settle(group, outcome)
                if self.scheduler is None:
                    return self._next_whole_trial(request)
                self.preempted |= self._job.preempted
                work = None if self.failure or self.preempted else self.scheduler.next_segment(group)
                if not isinstance(work, Entry):
                    return work and AskLater(self._changes, work.seconds)
                assert work.served is not None and work.groups is not None
                segment = Segment(len(work.curve.scores), work.kept, self.scheduler.rules)
                return self._start(work.served, request, work.groups, segment, work.seconds_spent)
        except BaseException as error:
            place = Status(0, phase="the study (its storage, sampler or callbacks)")
            self._fail(Report.of_exception(place, error), error)
            return None

    def _next_whole_trial(self, request: NextTrial) -> Order | AskLater | None:
        if not self.may_draw():
            return None
        plan = self._context.plan
        if plan and not self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]) and not plan(self.study):
            return AskLater(self._changes) if self._running else None  # the running trials' scores may call for more
        return self._start(self.serve(), request, [request.group])

    def _wake(self) -> None:
        if len(self._groups) > 1:
            self._changes = self._keys.add("changes")

    def room(self) -> int | None:
        """Return how many more trials may be drawn, as far as the counts say."""
        options = self._options
        limits = [] if options.n_trials is None else [options.n_trials - self._started]
        limits += [] if options.max_trials is None else [max(0, options.max_trials - self.recovery.counted())]
        if hasattr(sampler := self.study.sampler, "trials_left"):  # the grid of a sweep file
            limits.append(sampler.trials_left(self.study))
        return min(limits, default=None)

    def may_draw(self) -> bool:
        options = self._options
        if not self._stopped and self.recovery.was_asked_to_stop():
            logger.info("`hf-ddp study stop` was run. The running trials will finish, and no new one starts.")
            self.stop()
        out_of_time = options.timeout is not None and time.monotonic() - self._began >= options.timeout
        if self._stopped or self.failure or self.preempted or out_of_time or self._started == options.n_trials:
            return False
        self.recovery.look_for_dead_jobs()
        if self.room() == 0 or compat.left_in_grid(self.study) == 0:
            return False
        if self._sampler_ran_out and not self.study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            return False
        self.preempted = self._job.preempted
        return not self.preempted

    def serve(self, trial: optuna.Trial | None = None) -> ServedTrial:
        """Draw a new trial, unless one is given."""
        if trial is None:
            self._started += 1
        return ServedTrial(trial or self.recovery.ask(), self.recovery, self.traits)

    def _start(
        self,
        served: ServedTrial,
        asker: NextTrial,
        groups: Sequence[int],
        segment: Segment | None = None,
        spent: float = 0,
    ) -> Order:
        trial = served.trial
        record = TrialRecord.of(compat.frozen(self.study, served.trial))
        members = [rank for group in groups for rank in self._groups[group]]
        self._orders += 1
        order = Order(
            trial.number,
            f"{record.job}-{self._orders}",
            directions_of(self.study),
            record.token or "",
            record.folders,
            record.strangers,
            record.reported,
            scales_steps=self.recovery.scales_steps,
            runs=record.runs,
            groups=len(groups),
            wants_inputs=self._inputs.wants_more,
            is_stored=self._options.storage is not None or self._options.study is not None,
            segment=segment,
            wide=members if len(groups) > 1 else None,
        )
        for group in groups:
            self._given[group] = self.disposal.add_to(order, group, self.stale())
        family = order.key if order.wide else asker.family
        self._running[groups[0]] = running = RunningTrial(served, members, family, order.key, self._job, self._lock)
        if self._options.trial_timeout:
            running.limit(self._options.trial_timeout, spent)
        self._progress.begin(trial.number)
        return self._given[asker.group]

    # Recording how they end.

    def _settle(self, group: int, outcome: TrialEnd, why: str = "preempted (SIGTERM)") -> None:
        running = self._running.pop(group)
        running.close()
        served = running.served
        number = running.number
        served.metrics = outcome.metrics or served.metrics
        if outcome.progress:
            served.note(progress=list(outcome.progress))
        if self._context.plan:
            self._wake()
        if self.scheduler and outcome.end == "paused":
            self._progress.pause(self.study, number)
            self.scheduler.paused(number)
            return
        ended = self._tell(served, outcome, why)
        if self.scheduler:
            value = ended.value if ended.state == TrialState.COMPLETE else None
            self.scheduler.ended(number, value, bool(TrialRecord.of(ended).replaced))
        self._call_back(ended)

    def prune(self, served: ServedTrial) -> None:
        self._call_back(self._tell(served, TrialEnd("pruned")))

    def _tell(self, served: ServedTrial, outcome: TrialEnd, why: str = "") -> FrozenTrial:
        """Record a trial as complete, pruned, failed or interrupted. A failure that is not caught ends the search."""
        earlier_failure = self.failure
        if outcome.report and outcome.report.verdict == "raise":
            self._fail(outcome.report)
        state = trial_end.record(served, outcome, earlier_failure, why)
        self.preempted |= outcome.end == "preempted"
        values = outcome.values if state == TrialState.COMPLETE else None
        was_stopped = self._stopped
        ended = self.study.tell(served.trial, values, state)  # type: ignore[arg-type]
        # A stop from inside `tell` is the sampler's. It takes an interrupted trial for done, but that must run again.
        self._sampler_ran_out |= self._stopped and not was_stopped
        self._stopped = was_stopped
        if TrialRecord.of(ended).replaced:
            self.recovery.queue_again(ended)
        elif not self._context.is_silent:
            self._progress.advance(self.study, ended)
        return ended

    def _call_back(self, ended: FrozenTrial) -> None:
        for callback in self._options.callbacks or ():
            callback(self.study, ended)

    def _fail(self, report: Report, error: BaseException | None = None) -> None:
        """End the search, and the trials that other groups are running."""
        if self.failure is None:
            self.failure = report
            self.error = error
            for running in self._running.values():
                running.cancel(report)
            self._wake()

    def _end_trials_on_request(self) -> None:
        asked = jobs.trials_to_end(self.study)
        for running in list(self._running.values()):
            if running.number in asked:
                running.end_early(f"Trial {running.number} was ended by `hf-ddp study stop`.")

    def spare_trials_without(self, rank: int) -> None:
        """The job is ending because of `rank`. Note that the other groups' trials are not to blame."""
        for running in list(self._running.values()):
            if rank not in running.members:
                TrialRecord.update(self.study, running.served.trial, spared=True)

    def stale(self) -> list[PausedState]:
        """Return the saved states of paused trials that will not be gone back to."""
        return self.scheduler.stale if self.scheduler else []
