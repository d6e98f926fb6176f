"""`scheduler="halving"`, on the coordinator: it gives each free group the next segment of a trial, wave by wave."""

import math
import time
from collections.abc import Callable
from typing import Protocol

import optuna
from optuna.samplers import BruteForceSampler, GridSampler, QMCSampler, RandomSampler
from optuna.trial import TrialState

from hf_ddp_ext.log import say_once
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.coordinator.served_trial import ServedTrial
from hf_ddp_ext.search.halving import promotion, wave
from hf_ddp_ext.search.halving.promotion import Curve, Task
from hf_ddp_ext.search.halving.time_plan import TimePlan
from hf_ddp_ext.search.halving.wave import Entry, Wave
from hf_ddp_ext.search.messages import AskLater, RungReached, Verdict
from hf_ddp_ext.search.study import folders
from hf_ddp_ext.search.study.folders import PausedState
from hf_ddp_ext.search.study.records import TrialRecord
from hf_ddp_ext.search.study.recovery import TrialRecovery

SMALL_STATES_BYTES = 1 << 30
"""If a whole wave's paused states fit into this, all are kept."""
MOST_KEPT_AT_A_RUNG = 12
"""Otherwise only this many of the leading trials at each rung keep theirs, or two for each group if that is more."""
_DRAWING_S = 0.5
_BLIND_SAMPLERS = (RandomSampler, GridSampler, QMCSampler, BruteForceSampler)


class Host(Protocol):
    """What the scheduler needs of the coordinator."""

    study: optuna.Study
    recovery: TrialRecovery

    def room(self) -> int | None: ...
    def may_draw(self) -> bool: ...
    def serve(self, trial: optuna.Trial | None = None) -> ServedTrial: ...
    def prune(self, served: ServedTrial) -> None: ...


class Scheduler:
    """One thread at a time calls it. `wake` tells the groups that wait to ask again."""

    def __init__(self, host: Host, groups: int, plan: TimePlan, wake: Callable[[], None]) -> None:
        self._host = host
        self._study = host.study
        self._groups = groups
        self._wake = wake
        self._total = host.room()
        self._plan = plan
        self._wave: Wave | None = None
        self._idle: set[int] = set()
        self._pausing: dict[int, tuple[list[float], bool]] = {}
        self._began: dict[int, float] = {}
        self._drawing: tuple[ServedTrial, float] | None = None
        self._spaces: set[frozenset[str]] = set()
        self._can_widen = True
        self._is_hurrying = False
        self._state_bytes = 0
        self.stale: list[PausedState] = []
        """The paused states that have been given up, in that order."""

    @property
    def rules(self) -> int:
        assert self._wave is not None
        return self._wave.rules

    # Giving out work.

    def next_segment(self, group: int) -> Entry | AskLater | None:
        """Return a trial that this group must now run, with others if it says so. None ends the search."""
        self._idle.add(group)
        while current := self._wave or self._open_wave():
            if not (current.is_full or self._may_draw(current.drawn + 1)):
                current.close()
            entries = current.entries
            due = [(entries[task.place], task.groups) for task in self._tasks(current)]
            due = [(entry, count) for entry, count in due if entry.groups is None]
            if not due and not any(entry.groups for entry in entries):
                self._settle(current)
                continue
            # A trial goes on where it paused if it can, since hosts may not share a disk.
            for entry, count in sorted(due, key=lambda each: (each[1], each[0].last_group not in (None, group))):
                block = range(group - group % count, group - group % count + count)
                if entry.number is None:
                    return AskLater(seconds=0.01) if self._is_drawing() else self._begin(self._draw(current), block)
                if self._idle.issuperset(block):
                    return self._begin(entry, block)
            return AskLater()
        self._wake()
        return None

    def _may_draw(self, trials: int) -> bool:
        """Tell whether a wave may grow to this many trials."""
        return self._host.may_draw() and self._plan.has_room_for(trials) and not compat.has_drawn_all(self._study)

    def _tasks(self, current: Wave) -> list[Task]:
        entries = current.entries
        due = promotion.tasks(current.curves, self._groups if self._can_widen else 1)
        waiting = [entries[task.place] for task in due if entries[task.place].groups is None]
        self._is_hurrying |= current.is_full and any(self._plan.must_hurry(entries, entry) for entry in waiting)
        if not self._is_hurrying:
            return due
        return self._plan.last_tasks(entries, bool(self._study.get_trials(False, [TrialState.COMPLETE])))

    def _open_wave(self) -> Wave | None:
        study = self._study
        adopted = self._host.recovery.adopted
        queued = study.get_trials(deepcopy=False, states=[TrialState.WAITING])
        may_draw = self._may_draw(1)
        if begun := wave.unfinished([*adopted, *queued] if may_draw else adopted):
            self._wave = Wave(study, begun[1], begun[0])
            for trial in [trial for trial in adopted if wave.facts_of(trial)["wave"] == self._wave.name]:
                adopted.remove(trial)
                self._wave.add(self._host.serve(compat.reopen(study, trial)), trial)
        # A trial that was queued later may have taken a retry's place in its wave. The retry then joins a new one.
        if may_draw and not (self._wave and self._wave.has_work):
            learns = not isinstance(study.sampler, _BLIND_SAMPLERS)
            self._wave = Wave(
                study, promotion.wave_size(self._host.room(), self._total, len(queued), self._groups, learns)
            )
        self._is_hurrying = False
        return self._wave

    def _is_drawing(self) -> bool:
        """Trials draw their values one after the other, so that a seeded sampler gives each the same ones again."""
        if self._drawing:
            served, since = self._drawing
            names = frozenset(served.trial.params)
            if names not in self._spaces and not served.has_drawn and time.monotonic() - since < _DRAWING_S:
                return True
            self._spaces |= {names} - {frozenset()}
        return False

    def _draw(self, current: Wave) -> Entry:
        served = self._host.serve()
        trial = compat.frozen(self._study, served.trial)
        self._drawing = None if "fixed_params" in trial.system_attrs else (served, time.monotonic())
        return current.add(served, trial)

    def _begin(self, entry: Entry, block: range) -> Entry:
        assert entry.number is not None
        entry.groups = block
        entry.last_group = block[0]
        self._began[entry.number] = time.monotonic()
        self._idle.difference_update(block)
        self._record(entry, paused=False)
        if len(block) > 1:
            self._wake()
        return entry

    def _settle(self, current: Wave) -> None:
        self._wave = None
        for entry in current.entries:
            if served := entry.served:
                self._give_up(entry, None)
                self._host.prune(served)
        self._wake()

    # Hearing from trials.

    def reach(self, report: RungReached) -> Verdict:
        """A score counts only once the trial goes on or has paused, so a retry is always due where it is heading."""
        assert self._wave is not None
        current = self._wave
        entry = self._wave.find(report.number)
        number = report.number
        score = wave.sign_of(self._study) * report.score if math.isfinite(report.score) else math.inf
        if report.keeps_best and entry.served and math.isfinite(score):
            reported = compat.frozen(self._study, entry.served.trial).intermediate_values.values()
            earlier = [wave.sign_of(self._study) * value for value in reported if math.isfinite(value)]
            score = min([score, *earlier, *entry.curve.scores])
        before = entry.curve
        groups = entry.groups or ()
        if not before.scores and math.isfinite(score):
            self._plan.learn(time.monotonic() - self._began[number], report.seconds_left)
        self._can_widen &= report.can_widen
        self._state_bytes = max(self._state_bytes, report.state_bytes)
        entry.seconds_left = report.seconds_left
        scores = before.scores + [score] * (report.rungs - len(before.scores))
        entry.curve = Curve(scores, has_ended=score == math.inf)
        place = next(place for place, each in enumerate(current.entries) if each is entry)
        self._is_hurrying |= current.is_full and self._plan.must_hurry(current.entries, entry)
        task = next((task for task in self._tasks(current) if task.place == place), None)
        if task and (task.groups == len(groups) or self._is_hurrying):
            self._record(entry, paused=False)
            self._wake()
            return "go on"
        saves = not entry.curve.has_ended and (task is not None or self._deserves_a_state(current, place))
        entry.curve = before
        self._pausing[number] = (scores, saves)
        return "save and pause" if saves else "pause"

    def paused(self, number: int) -> None:
        current, entry = self._stop(number)
        scores, has_saved = self._pausing.pop(number)
        earlier, entry.kept = entry.kept, len(scores) - 1 if has_saved else None
        entry.curve = Curve(scores, has_ended=math.inf in scores)
        self._record(entry, paused=True)
        if earlier is not None:
            self._give_up(entry, earlier)
        due = {task.place for task in self._tasks(current)}
        for place, other in enumerate(current.entries):
            is_spare = other.served and other.groups is None and place not in due
            if is_spare and other.kept is not None and not self._deserves_a_state(current, place):
                earlier, other.kept = other.kept, None
                self._record(other, paused=True)
                self._give_up(other, earlier)

    def ended(self, number: int, value: float | None, runs_again: bool) -> None:
        """The study has been told how the trial ended. Only a complete one has a value."""
        _, entry = self._stop(number)
        self._pausing.pop(number, None)
        if value is not None:
            entry.curve.complete(wave.sign_of(self._study) * value)
        if value is not None and not entry.curve.scores:
            say_once(
                f"Trial {number} finished without reaching a rung, so the scheduler could not pause it. It needs a "
                "training of two steps or more, and under optimize() a trainer with a PruningCallback."
            )
        if not runs_again:
            self._give_up(entry, None)
        entry.curve.has_ended = True
        entry.served = None

    def _stop(self, number: int) -> tuple[Wave, Entry]:
        assert self._wave is not None
        entry = self._wave.find(number)
        entry.groups = None
        entry.seconds_spent += time.monotonic() - self._began.pop(number)
        self._wake()
        return self._wave, entry

    # Paused states.

    def _deserves_a_state(self, current: Wave, place: int) -> bool:
        """A trial without one can still be promoted. It then trains its earlier segments again, to the same weights."""
        curves = current.curves
        if self._state_bytes * len(curves) <= SMALL_STATES_BYTES:
            return True
        rung = len(curves[place].scores) - 1
        return place in promotion.likely_to_go_on(curves, rung)[: max(MOST_KEPT_AT_A_RUNG, 2 * self._groups)]

    def _give_up(self, entry: Entry, rung: int | None) -> None:
        assert entry.served is not None
        record = TrialRecord.of(compat.frozen(self._study, entry.served.trial))
        self.stale += [PausedState(folder, rung) for folder in folders.of_record(record)]

    def _record(self, entry: Entry, paused: bool) -> None:
        assert self._wave is not None and entry.served is not None
        TrialRecord.update(self._study, entry.served.trial, scheduled=self._wave.facts(entry), paused=paused)
