"""The trials that the scheduler compares with each other, and what it records of them in the study.

A trial's record has `paused`, and under `scheduled` its wave, the wave's size and rules, its place, its scores at the
rungs (negated if the study maximizes, and null if not finite), the rung of its paused state, and its times.
"""

import math
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from hf_ddp_ext.search.coordinator.served_trial import ServedTrial
from hf_ddp_ext.search.halving import rung_steps
from hf_ddp_ext.search.halving.promotion import Curve
from hf_ddp_ext.search.study.records import TrialRecord


@dataclass
class Entry:
    """One place in a wave."""

    curve: Curve = field(default_factory=Curve)
    number: int | None = None
    """It is None until a trial has been drawn for the place."""
    served: ServedTrial | None = None
    """The trial, until the study has been told how it ended."""
    kept: int | None = None
    """The rung at which its state was saved, unless that has been given up."""
    seconds_spent: float = 0.0
    seconds_left: float = 0.0
    groups: range | None = None
    """The groups that are running it now."""
    last_group: int | None = None

    def load(self, trial: FrozenTrial, sign: float) -> None:
        facts = facts_of(trial)
        self.number = trial.number
        self.kept = facts.get("kept")
        self.seconds_spent = facts.get("seconds_spent", 0.0)
        self.seconds_left = facts.get("seconds_left", 0.0)
        scores = [math.inf if score is None else score for score in facts.get("scores", ())]
        self.curve = Curve(scores, trial.state.is_finished() or math.inf in scores)
        if trial.state == TrialState.COMPLETE and trial.value is not None:
            self.curve.complete(sign * trial.value)


def facts_of(trial: FrozenTrial) -> dict[str, Any]:
    return TrialRecord.of(trial).scheduled


def sign_of(study: optuna.Study) -> float:
    """Return the factor that makes a lower score the better one."""
    return -1.0 if study.direction == optuna.study.StudyDirection.MAXIMIZE else 1.0


class Wave:
    """Places for trials, in the order in which they are drawn, and the best trial of the earlier waves."""

    def __init__(self, study: optuna.Study, size: int, name: str | None = None) -> None:
        """With the name of a wave that another job began, take in those of its trials that have ended."""
        self.name = name or uuid.uuid4().hex[:12]
        self._size = size
        self.rules = rung_steps.VERSION
        self._sign = sign_of(study)
        self._places = {place: Entry() for place in range(size)}
        self._queued_again: set[int] = set()
        earlier = []
        for trial in study.get_trials(deepcopy=False):
            facts = facts_of(trial)
            self.rules = facts.get("rules", 2) if facts.get("wave") == self.name else self.rules
            if facts.get("wave") != self.name:
                if trial.state == TrialState.COMPLETE and facts.get("scores"):
                    earlier.append(trial)
            elif trial.state == TrialState.WAITING:
                self._queued_again.add(facts["place"])
            elif trial.state.is_finished() and not TrialRecord.of(trial).replaced:
                self._places[facts["place"]].load(trial, self._sign)
        self._incumbent: list[Entry] = []
        if earlier:
            self._incumbent = [Entry()]
            self._incumbent[0].load(min(earlier, key=lambda trial: self._sign * (trial.value or 0.0)), self._sign)
            self._incumbent[0].curve.is_incumbent = True

    @property
    def entries(self) -> list[Entry]:
        """The order is that of the places in `halving`."""
        return [*self._places.values(), *self._incumbent]

    @property
    def curves(self) -> list[Curve]:
        return [entry.curve for entry in self.entries]

    @property
    def drawn(self) -> int:
        return sum(entry.number is not None for entry in self._places.values())

    @property
    def is_full(self) -> bool:
        return self.drawn == len(self._places)

    @property
    def has_work(self) -> bool:
        return not self.is_full or any(entry.served for entry in self._places.values())

    def close(self) -> None:
        """Do without the trials that have not been drawn."""
        self._places = {place: entry for place, entry in self._places.items() if entry.number is not None}

    def add(self, served: ServedTrial, trial: FrozenTrial) -> Entry:
        """Give a trial a free place. One that was interrupted gets its old place and its scores back."""
        facts = facts_of(trial)
        free = [place for place, entry in self._places.items() if entry.number is None]
        is_back = facts.get("wave") == self.name and facts["place"] in free
        entry = self._places[facts["place"] if is_back else min(free, key=self._queued_again.__contains__)]
        entry.load(trial, self._sign)
        entry.served = served
        return entry

    def find(self, number: int) -> Entry:
        return next(entry for entry in self._places.values() if entry.number == number)

    def facts(self, entry: Entry) -> dict[str, object]:
        return {
            "wave": self.name,
            "size": self._size,
            "rules": self.rules,
            "place": next(place for place, each in self._places.items() if each is entry),
            "scores": [score if math.isfinite(score) else None for score in entry.curve.scores],
            "kept": entry.kept,
            "seconds_spent": entry.seconds_spent,
            "seconds_left": entry.seconds_left,
        }


def unfinished(trials: Iterable[FrozenTrial]) -> tuple[str, int] | None:
    """Return the name and size of the first wave to which any of these trials belongs."""
    return next(((facts["wave"], facts["size"]) for facts in map(facts_of, trials) if facts), None)
