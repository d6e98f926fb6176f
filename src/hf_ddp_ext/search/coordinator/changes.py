"""Whether a job trains on the data and the model that the study's earlier jobs did, on the coordinator.

`hyperparameter_search` knows its inputs before any trial. An objective builds them from the values that it draws, so
there two fingerprints are compared only if those values cannot be the reason for a difference.
"""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from hf_ddp_ext.errors import SearchRefused, StudyRefused
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.choices import as_stored
from hf_ddp_ext.search.study.records import TrialRecord

FORMAT_VERSION = 1
TRIALS_SEEN = 4
"""How many trials of each job take a fingerprint."""
WHOLE = "all rows of"
SAMPLE = "a sample of"
_ATTRIBUTE = "hf_ddp_ext:inputs"
_MOST_KEPT = 40

Digests = dict[str, str]
"""One input, by each way of looking at it that was possible. Only ways that both sides have are compared."""


@dataclass
class Inputs:
    """The fingerprint of what one search or one trial trains on."""

    parts: dict[str, Digests]
    """By what a message calls them, such as "the training data"."""
    number: int | None = None
    """The trial's, or None if it holds for all trials."""
    arguments: dict[str, list[str]] = field(default_factory=dict)
    """The training arguments that equal each of the trial's values. A value that an argument follows from trial to
    trial has gone into it, and so has not chosen the data or the model."""
    shard_of: list[int] | None = None
    """The ranks of a parallel trial that says its data is presharded."""
    job: str = ""


def differ(one: Digests, other: Digests) -> bool:
    shared = one.keys() & other.keys()
    if any(WHOLE in view for view in shared):  # unlike a sample, that does not depend on the order of the rows
        shared = {view for view in shared if SAMPLE not in view}
    return any(one[view] != other[view] for view in shared)


class Changes:
    """Keeps the fingerprints in the study, and refuses one that contradicts them."""

    def __init__(self, study: optuna.Study, allows_changes: bool) -> None:
        self._study = study
        self._job = uuid.uuid4().hex[:12]
        stored = compat.study_attrs(study).get(_ATTRIBUTE, {})
        if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError("The study was written by a newer hf_ddp_ext. Upgrade to go on with it.")
        starts_anew = allows_changes or not _has_results(study)
        self._earlier = [] if starts_anew else [Inputs(**each) for each in stored.get("seen", ())]
        self._own: list[Inputs] = []

    @property
    def wants_more(self) -> bool:
        return len(self._own) < TRIALS_SEEN and all(each.number is not None for each in self._own)

    def hear(self, inputs: Inputs) -> None:
        inputs.job = self._job
        self._own = [each for each in self._own if each.number != inputs.number]
        if changed := [part for part in inputs.parts if self._has_changed(part, inputs)]:
            raise StudyRefused(
                f"The study {self._study.study_name!r} was begun before a change to {' and '.join(changed)}, so its "
                "scores cannot be compared with new ones. Pass another study_name to begin a new study, or "
                "allow_changes=True to go on with this one (for a sweep, --study-name or --allow-changes)."
            )
        self._check_shards(inputs)
        self._own.append(inputs)
        seen = [asdict(each) for each in [*self._earlier, *self._own][:_MOST_KEPT]]
        compat.set_study_attr(self._study, _ATTRIBUTE, {"version": FORMAT_VERSION, "seen": seen})

    def _has_changed(self, part: str, new: Inputs) -> bool:
        earlier, own = ([each for each in seen if part in each.parts] for seen in (self._earlier, self._own))
        suspects = [each for each in earlier if differ(each.parts[part], new.parts[part])]
        if not suspects:
            return False
        by_job = [[each for each in earlier if each.job == job] for job in {each.job for each in earlier}]
        by_job.append([*own, new])
        pairs = [(one, other) for seen in by_job for index, one in enumerate(seen) for other in seen[:index]]
        varying = [(one, other) for one, other in pairs if differ(one.parts[part], other.parts[part])]
        if any(not self._causes(*pair) for pair in varying):
            return False  # it varies by itself, as an unseeded split does
        # A number that has moved within one job without changing this part is taken not to choose it.
        is_constant = not varying and len(suspects) == len(earlier)
        cleared = {name for pair in pairs for name in self._causes(*pair, only_numbers=True)} if is_constant else set()
        return any(not self._causes(each, new) - cleared for each in suspects)

    def _causes(self, one: Inputs, other: Inputs, only_numbers: bool = False) -> set[str]:
        """Return the searched values that differ between two trials, and may have chosen their data or model."""
        if one.number is None or other.number is None:
            return set() if one.number == other.number else {"the way in"}
        trials = self._study.get_trials(deepcopy=False)
        first = trials[one.number]
        second = trials[other.number]
        distributions = first.distributions | second.distributions
        names = {
            name for name in distributions if set(one.arguments.get(name, ())).isdisjoint(other.arguments.get(name, ()))
        }
        if only_numbers:
            names = {name for name in names if not isinstance(distributions[name], CategoricalDistribution)}
        return {name for name in names if as_stored(first.params.get(name)) != as_stored(second.params.get(name))}

    def _check_shards(self, new: Inputs) -> None:
        """Groups that shard the data among their own ranks all hold the same. Shards of the whole job differ."""
        others: Sequence[Inputs] = [each for each in self._own if each.shard_of not in (None, new.shard_of)]
        for other in others if new.shard_of else ():
            part = "the training data"
            if differ(other.parts.get(part, {}), new.parts.get(part, {})) and not self._causes(other, new):
                raise SearchRefused(
                    "Trials that run side by side have different presharded data, so each sees only a part of it. "
                    "Shard it inside the objective, by torch.distributed's rank and world size, or leave "
                    "ranks_per_trial out."
                )


def _has_results(study: optuna.Study) -> bool:
    """Tell whether any trial has a score, or may go on from a checkpoint."""
    for trial in study.get_trials(deepcopy=False):
        is_unfinished = not trial.state.is_finished() and bool(TrialRecord.of(trial).folders)
        if is_unfinished or trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
            return True
    return False
