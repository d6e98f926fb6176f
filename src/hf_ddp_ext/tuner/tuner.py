"""The order of `tune`'s trials: the user's own values, a ladder of rates, and then one other value at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from hf_ddp_ext.tuner import knobs, ladder
from hf_ddp_ext.tuner.outcomes import Outcome, Values, noise_between

MOST_TRIES = 2

Affords = Callable[[float, float, bool], bool]
"""Tells whether a trial of this length fits, beside the verdict on a winner of that length, and if it is essential."""


@dataclass
class Start:
    """The user's own values, and the names by which each can be set."""

    rates: dict[str, float]
    """Several rates are scaled together, and the first stands for all on the ladder."""
    usual_rate: float | None = None
    others: dict[str, float | str] = field(default_factory=dict)
    """The other values that may be tried, by their fields' names."""
    names: dict[str, str] = field(default_factory=dict)
    """The name that sets a field, where the user has written its value under another."""
    steps: int = 0
    metric: str = "eval_loss"
    earlier_rates: Sequence[float] = ()
    """Rates to try first."""


class Tuner:
    """Chooses each trial's values from the outcomes so far, oldest first, so that a search can go on from any point."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.own: Values = dict(start.rates)

    def rate_of(self, outcome: Outcome) -> float:
        return float(outcome.values[next(iter(self.start.rates))])

    def baseline(self, outcomes: Sequence[Outcome]) -> Outcome | None:
        """Return the last try of the user's own values."""
        return next((each for each in reversed(outcomes) if each.values == self.own), None)

    def next_values(self, outcomes: Sequence[Outcome], untrained: Outcome | None, affords: Affords) -> Values | None:
        """Return None if there is nothing to try until a running trial has ended."""
        wanted, is_essential = self._wanted(outcomes, untrained)
        if wanted is None or wanted == self.own:
            return wanted
        winner = self.length_of(self.choice(outcomes, untrained) or Outcome())
        length = self.length_of(Outcome(wanted))
        return wanted if affords(length, max(length, winner), is_essential) else None

    def has_more(self, outcomes: Sequence[Outcome], untrained: Outcome | None) -> bool:
        return self._wanted(outcomes, untrained)[0] is not None

    def _wanted(self, outcomes: Sequence[Outcome], untrained: Outcome | None) -> tuple[Values | None, bool]:
        baseline = self.baseline(outcomes)
        if baseline is None or baseline.state == "failed":
            return self.own if self._failures(outcomes, self.own) < MOST_TRIES else None, True
        if not self.start.rates:
            return None, False
        tried = {
            self.rate_of(each): each
            for each in self._ladder(outcomes)
            if each.state != "failed" or self._failures(outcomes, each.values) >= MOST_TRIES
        }
        earlier = [ladder.Rate(rate, False) for rate in self.start.earlier_rates if ladder.is_new(rate, tried)]
        own = self.rate_of(baseline)
        if rate := next(iter(earlier), None) or ladder.next_rate(own, self.start.usual_rate, tried, untrained):
            first, *others = self.start.rates
            scaled = {name: float(f"{self.start.rates[name] * rate.value / own:.3g}") for name in others}
            return {first: rate.value, **scaled}, rate.extends
        is_idle = all(each.state != "running" for each in outcomes)
        return self._next_change(outcomes, untrained) if is_idle else None, False

    def _failures(self, outcomes: Sequence[Outcome], values: Values) -> int:
        return sum(each.state == "failed" and each.values == values for each in outcomes)

    def _ladder(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return [each for each in outcomes if each.values.keys() == self.own.keys()]

    def _next_change(self, outcomes: Sequence[Outcome], untrained: Outcome | None) -> Values | None:
        start = self.start
        best = self.choice(outcomes, untrained)
        if best is None or not start.others:
            return None
        for change in knobs.changes(start.others, self._by_field(best.values), start.steps, start.metric):
            named = {start.names.get(name, name): value for name, value in change.items()}
            if not any(named.items() <= each.values.items() for each in outcomes):
                return best.values | named
        return None

    def _by_field(self, values: Values) -> Values:
        fields = {name: field for field, name in self.start.names.items()}
        return {fields.get(name, name): value for name, value in values.items()}

    def length_of(self, outcome: Outcome) -> float:
        """Return the cost of its whole training, in trainings with the user's own values."""
        return knobs.length_of(self.start.others, self._by_field(outcome.values))

    def choice(self, outcomes: Sequence[Outcome], untrained: Outcome | None) -> Outcome | None:
        """Return the best rate's trial, with each later change that gained more than the noise."""
        rates = [each for each in self._ladder(outcomes) if each.state == "complete"]
        if not rates:
            return None
        best = ladder.best_of(sorted(rates, key=lambda each: each.values != self.own))
        for change in [each for each in outcomes if each.state == "complete" and each.values.keys() != self.own.keys()]:
            start = (untrained or min(rates, key=self.rate_of)).score
            noise = 2 * noise_between(best, change) or ladder.CLEAR_SHARE * abs(start - best.score)
            if best.score - change.score > max(noise, ladder.CLEAR_SHARE / 5 * (start - best.score)):
                best = change
        return best

    def should_cut(self, trial: Outcome, outcomes: Sequence[Outcome], untrained: Outcome | None) -> bool:
        """Tell whether a rate's trial is hopeless. The user's own values always finish, for the verdict."""
        leader = self.choice(outcomes, untrained)
        if leader is None or trial.values == self.own or trial.values.keys() != self.own.keys():
            return False
        return ladder.is_hopeless(trial, self.rate_of(trial) > self.rate_of(leader), leader, untrained)

    def has_learnt_nothing(self, outcomes: Sequence[Outcome], untrained: Outcome | None) -> bool:
        return not any(ladder.has_learnt(each, untrained) for each in outcomes if each.state == "complete")
