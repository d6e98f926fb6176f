"""Comparing what a job trains on with the study's record of digests, on the coordinator.

`hyperparameter_search` knows its inputs before any trial. An objective builds them from the values that it draws, so
a difference between two of its trials proves nothing yet. `trials/checks/input_check.py` then looks for the proof.
"""

from dataclasses import dataclass, replace
from typing import Literal

import optuna

from hf_ddp_ext.log import say_once
from hf_ddp_ext.search.study import digests
from hf_ddp_ext.search.study.digests import DigestRecord, Named
from hf_ddp_ext.search.study.records import TrialRecord

_IN_THE_BATCH = {"per_device_train_batch_size", "gradient_accumulation_steps"}


@dataclass
class TrialDigests:
    """What one trial trains on. The answer is another trial's, if that differs and must be explained."""

    number: int
    named: Named
    ranks: tuple[int, ...] = ()
    is_shard: bool = False
    """It runs beside other trials, and says that its data is presharded."""
    stage: Literal["first", "explained", "trained"] = "first"


class Changes:
    """Refuses a job that does not fit its study, and records one that does."""

    def __init__(self, study: optuna.Study, allows_changes: bool, groups: int) -> None:
        self._study = study
        self._allows_changes = allows_changes
        self._groups_wanted = min(2, groups)
        self._groups_heard: set[tuple[int, ...]] = set()
        self._first: TrialDigests | None = None
        self._earlier: TrialDigests | None = None
        record = DigestRecord.of(study)
        if record.trial is not None and not allows_changes and digests.has_results(study):
            self._earlier = TrialDigests(record.trial, record.of_trial)

    @property
    def wants_more(self) -> bool:
        return len(self._groups_heard) < self._groups_wanted

    def check(self, named: Named) -> None:
        """Raise if what holds for all trials has changed, apart from the arguments that trials have set."""
        before = DigestRecord.of(self._study).named
        trials = self._study.get_trials(deepcopy=False)
        searched = {name for trial in trials for name in (*trial.params, *TrialRecord.of(trial).arguments)}
        if searched & _IN_THE_BATCH:
            searched.add(digests.BATCH)
        fixed = _for_other_ranks(before, {name: each for name, each in named.items() if name not in searched})
        if not self._allows_changes and (changed := digests.compare(self._study, fixed)):
            raise digests.refusal(self._study.study_name, changed, before, named)
        digests.store(self._study, named)

    def hear(self, new: TrialDigests) -> TrialDigests | None:
        if new.stage == "trained":
            self._hear_late(new)
            return None
        other = self._to_compare_with(new)
        if new.stage == "first" and other and digests.differing(other.named, new.named):
            return other
        self._groups_heard.add(new.ranks)
        if self._first is None:
            self._keep(new)
        return None

    def _to_compare_with(self, new: TrialDigests) -> TrialDigests | None:
        first = self._first
        if first is None and self._earlier:
            return replace(self._earlier, named=_for_other_ranks(new.named, self._earlier.named))
        # Groups that shard the data among their own ranks all hold the same. Shards of the whole job differ.
        if first and first.is_shard and new.is_shard and first.ranks != new.ranks:
            return replace(first, named={digests.TRAINING: first.named[digests.TRAINING]})
        return None

    def _hear_late(self, new: TrialDigests) -> None:
        """Compare the validation data that a trainer gets only after its training, where no replay can reach.

        Scores on other rows cannot be compared, whatever the cause. Other tokens may follow from the searched values.
        """
        if self._earlier and (changed := digests.differing(self._earlier.named, new.named)):
            before = self._earlier.named[digests.VALIDATION]
            rows = {view: digest for view, digest in before.items() if view.endswith(digests.UNTOKENIZED)}
            if digests.differ(rows, new.named[digests.VALIDATION]):
                raise digests.refusal(self._study.study_name, changed, self._earlier.named, new.named)
            say_once(
                f"Trial {new.number} differs from trial {self._earlier.number} in {' and '.join(changed)}. If the "
                "searched values are not the reason, their scores cannot be compared: pass another study_name."
            )
        if self._first and self._first.number == new.number:
            self._keep(replace(self._first, named=self._first.named | new.named))

    def _keep(self, first: TrialDigests) -> None:
        self._first = first
        replace(DigestRecord.of(self._study), trial=first.number, of_trial=first.named).save(self._study)


def _for_other_ranks(other: Named, named: Named) -> Named:
    """Leave out what follows from the number of ranks, if that has changed. A restart often cannot choose it."""
    changed = digests.differing(other, named)
    if digests.RANKS not in changed:
        return named
    if digests.BATCH in changed:
        say_once(
            "This job has another number of ranks than the study's last one, and so another global batch. Set the "
            "batch size or the accumulation to match, or its scores may not be comparable."
        )
    return {name: each for name, each in named.items() if name not in (digests.RANKS, digests.BATCH)}
