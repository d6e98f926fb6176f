"""Letting a study outlive its job: who runs each trial, and which trials must run again.

Each job's lease is in the study's system attribute "hf_ddp_ext:job:ID".
"""

import math
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.log import logger, say_once
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study import jobs
from hf_ddp_ext.search.study.records import ATTRIBUTE, FORMAT_VERSION, StudyRecord, TrialRecord, as_stored

T = TypeVar("T")

MOST_TRIES = 3
RENEW_S = 5.0
LEASE_S = 60.0
_INHERITED = ("grid_id", "search_space")


class TrialRecovery:
    """Signs this job's trials, and queues again those that a dead or preempted job left unfinished."""

    def __init__(self, study: optuna.Study, adopts: bool = False) -> None:
        self._study = study
        self._id = uuid.uuid4().hex[:12]
        self._adopts = adopts
        self.adopted: list[FrozenTrial] = []
        """The paused trials of dead jobs, which go on in this one if it has the scheduler."""
        self._lasting = not compat.is_in_memory(study)
        self._first_seen: dict[str, tuple[float, float]] = {}
        self._proven_alive: set[str] = set()
        self._looked_at = time.monotonic()
        self._asked = (0, 0.0)
        self._outlook: Callable[[], Mapping[str, object]] = dict
        self._closed = threading.Event()
        self._renewer: threading.Thread | None = None

    def open(self, progress: Callable[[], None]) -> None:
        """Take over what dead jobs left. Waits, at most for one lease, to learn whether a job elsewhere lives."""
        trials = self._study.get_trials(deepcopy=False)
        self.scales_steps = bool(self.first_of("scales_steps", not any(trial.intermediate_values for trial in trials)))
        if not self._lasting:
            for trial in trials:  # an earlier search in this process may have ended with an exception
                if trial.state == TrialState.RUNNING and TrialRecord.of(trial).paused:
                    self._recover(trial)
            return
        jobs.record_marked_ends(self._study)
        self._renew()  # the paused trials that this job adopts must have an owner that the next job knows
        while self._recover_dead_jobs():
            say_once(
                f"A trial is marked as running on another host. Waiting up to {LEASE_S:g} s to see if it is alive."
            )
            progress()
            time.sleep(0.5)
        trials = self._study.get_trials(deepcopy=False)
        retried = {TrialRecord.of(trial).retry_of for trial in trials}
        for trial in trials:  # a job may have died between failing a trial and queuing it again
            if trial.state == TrialState.FAIL and TrialRecord.of(trial).replaced and trial.number not in retried:
                self.queue_again(trial)

    def keep_lease(self, outlook: Callable[[], Mapping[str, object]], on_renewal: Callable[[], None]) -> None:
        """Renew a stored study's lease every few seconds until `close`, in a thread that then calls `on_renewal`.

        `outlook` returns how far this job is. That is put in the lease, for `hf-ddp study status`.
        """
        self._outlook = outlook
        if self._lasting:
            self._renewer = threading.Thread(
                target=self._keep_renewing, args=[on_renewal], name="hf_ddp_ext-lease", daemon=True
            )
            self._renewer.start()

    def close(self) -> None:
        self._closed.set()
        if self._renewer:
            self._renewer.join()
            try:
                self._renew(ended=True)
            except Exception:  # the storage may be the reason for closing
                jobs.mark_end(self._study, self._id)

    def look_for_dead_jobs(self) -> None:
        if self._lasting and time.monotonic() - self._looked_at > RENEW_S:
            self._recover_dead_jobs()

    def was_asked_to_stop(self) -> bool:
        return self._lasting and self._id in jobs.asked_to_stop(self._study)

    def ask(self) -> optuna.Trial:
        """Begin a trial and sign it. The lease says first that one is being begun, in case the job dies between."""
        self._asked = (self._asked[0] + 1, time.time())
        if self._lasting:
            self._renew()
            compat.fail_stale_trials(self._study)
        trial = self._study.ask()
        token = TrialRecord.of(compat.frozen(self._study, trial)).token or uuid.uuid4().hex[:12]
        TrialRecord.update(self._study, trial, job=self._id, asked=self._asked[0], token=token)
        return trial

    def first_of(self, name: str, value: T) -> T:
        """Return what the study has recorded under this name, which is `value` if it had nothing."""
        first: T | None = getattr(StudyRecord.of(self._study), name)
        if first is None:
            StudyRecord.update(self._study, **{name: value})
        return value if first is None else first

    def counted(self) -> int:
        """Trials toward max_trials. One that was interrupted and runs again counts once."""
        trials = self._study.get_trials(deepcopy=False)
        return sum(trial.state != TrialState.WAITING and not TrialRecord.of(trial).replaced for trial in trials)

    def queue_again(self, trial: FrozenTrial) -> None:
        record = TrialRecord.of(trial)
        attrs = trial.system_attrs
        reported = {str(step): value for step, value in trial.intermediate_values.items() if math.isfinite(value)}
        again = TrialRecord(token=record.token, folders=record.folders, roots=record.roots, strangers=record.strangers)
        again.retry_of = trial.number
        again.reported = record.reported | reported
        again.runs = record.runs
        again.deaths = record.deaths
        again.scheduled = record.scheduled
        system = {key: attrs[key] for key in _INHERITED if key in attrs} | {ATTRIBUTE: as_stored(again)}
        if params := attrs.get("fixed_params", {}) | trial.params:
            system["fixed_params"] = params
        user = {key: value for key, value in trial.user_attrs.items() if key != "failure"}
        self._study.add_trial(optuna.trial.create_trial(state=TrialState.WAITING, user_attrs=user, system_attrs=system))

    def _keep_renewing(self, on_renewal: Callable[[], None]) -> None:
        while not self._closed.wait(RENEW_S):
            try:
                self._renew()
                on_renewal()
            except Exception as error:
                say_once(f"The study's lease could not be renewed, so another job may take over its trials: {error}")

    def _renew(self, ended: bool = False) -> None:
        lease = jobs.own_process() | {"version": FORMAT_VERSION, "ended": ended}
        lease |= {"renewed": time.time(), "asked": list(self._asked)}
        compat.set_study_attr(self._study, jobs.LEASE + self._id, {**lease, **self._outlook()})

    def _recover_dead_jobs(self) -> bool:
        """Fail and queue again the running trials of dead jobs. Returns whether some job's fate is still open."""
        self._looked_at = time.monotonic()
        running = self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING])
        running = [trial for trial in running if TrialRecord.of(trial).job != self._id]
        leases = jobs.leases(self._study) if running else {}
        undecided = False
        for trial in running:
            owner = TrialRecord.of(trial).job or self._owner_of_unsigned(trial, leases)
            if owner in leases and owner != self._id:
                alive = self._is_alive(owner, leases[owner])
                undecided |= alive is None
                if alive is False:
                    self._recover(trial, has_died=not leases[owner]["ended"])
        return undecided

    def _is_alive(self, owner: str, lease: dict[str, Any]) -> bool | None:
        if (known := jobs.is_known_alive(lease)) is not None:
            return known
        renewed, since = self._first_seen.setdefault(owner, (lease["renewed"], time.monotonic()))
        if renewed != lease["renewed"]:
            self._first_seen[owner] = (lease["renewed"], time.monotonic())
            self._proven_alive.add(owner)
            return True
        # Clocks may disagree, so an old date counts only after some renewals have been missed before our eyes.
        watched = time.monotonic() - since
        if watched > LEASE_S or (watched > 2.5 * RENEW_S and time.time() - renewed > LEASE_S):
            return False
        return True if owner in self._proven_alive else None

    def _recover(self, trial: FrozenTrial, has_died: bool = True) -> None:
        """A job that ended in order leaves a trial running if its disk was full. That uses up no try."""
        record = TrialRecord.of(trial)
        if record.paused and self._adopts:
            TrialRecord.update(self._study, trial, job=self._id)
            self.adopted.append(compat.frozen(self._study, trial))
            return
        is_suspect = has_died and not (record.spared or record.paused)
        deaths = record.deaths + 1 if is_suspect else record.deaths
        end = "died" if has_died else "ended"
        again = deaths < MOST_TRIES and record.given_up is None
        fate = "It runs again with the same values." if again else f"It is given up after {MOST_TRIES} tries."
        fate = record.given_up or fate
        try:
            TrialRecord.update(self._study, trial, deaths=deaths, replaced=again)
            compat.set_attrs(self._study, trial, {"failure": f"Interrupted: its job {end}. {fate}"}, {})
            compat.mark_failed(self._study, trial)
        except RuntimeError:
            return  # another job was first
        logger.warning(f"Trial {trial.number} was running when its job {end}. {fate}")
        if again:
            self.queue_again(compat.frozen(self._study, trial))

    def _owner_of_unsigned(self, trial: FrozenTrial, leases: Mapping[str, Any]) -> str | None:
        """Return the job that had just announced a trial and never signed one. Any other is a plain Optuna worker's."""
        began = trial.datetime_start.timestamp() if trial.datetime_start else 0.0
        records = map(TrialRecord.of, self._study.get_trials(deepcopy=False))
        signed = {(record.job, record.asked) for record in records}
        for owner, lease in leases.items():
            count, when = lease.get("asked", (0, 0.0))
            if count and (owner, count) not in signed and -1 <= began - when <= 2:
                return owner
        return None


def spare(study: optuna.Study, number: int, token: str) -> None:
    """Note that a running trial was not the one that ended its job."""
    trial = study.get_trials(deepcopy=False)[number]
    if TrialRecord.of(trial).token == token:
        TrialRecord.update(study, trial, spared=True)
