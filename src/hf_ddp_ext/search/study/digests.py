"""The record of what a study's scores depend on: data, model, arguments and files, each under a name.

It lies in the study's system attribute "hf_ddp_ext:inputs". A name is what a message calls the thing, such as
"the training data" or "weight_decay". Only what both sides have is compared, so a difference is always a real one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import optuna
from optuna.trial import TrialState

from hf_ddp_ext.errors import StudyRefused
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.records import StudyRecord, TrialRecord

FORMAT_VERSION = 2
TRAINING = "the training data"
VALIDATION = "the validation data"
MODEL = "the model"
BATCH = "global batch"
RANKS = "the number of ranks"
VALUE = "value"
"""The view that holds a setting itself, which a message may show."""
UNTOKENIZED = "columns that no tokenizer changes"
"""The end of the name of the view that tells which rows a data set has, however they are cut or padded."""
_ATTRIBUTE = "hf_ddp_ext:inputs"

Digests = dict[str, str]
"""One thing's digests, by view. A view is one way of looking at it, such as the number of its rows."""
Named = dict[str, Digests]


@dataclass
class DigestRecord:
    """What the last job that was let into the study worked with."""

    named: Named = field(default_factory=dict)
    """What holds for all trials."""
    trial: int | None = None
    of_trial: Named = field(default_factory=dict)
    """What an objective has built from the values of that one trial."""

    @classmethod
    def of(cls, study: optuna.Study) -> "DigestRecord":
        stored = dict(compat.study_attrs(study).get(_ATTRIBUTE, {}))
        version = stored.pop("version", 1)
        if version > FORMAT_VERSION:
            raise ValueError("The study was written by a newer hf_ddp_ext. Upgrade to go on with it.")
        return cls(**stored) if version == FORMAT_VERSION else cls._of_format_1(study, stored.get("seen", []))

    @classmethod
    def _of_format_1(cls, study: optuna.Study, seen: Sequence[Mapping[str, Any]]) -> "DigestRecord":
        """Format 1 listed the digests of several jobs and trials, and kept the arguments in the study's record."""
        record = cls({name: {VALUE: value} for name, value in (StudyRecord.of(study).setup or {}).items()})
        for each in seen:
            if each["number"] is None:
                record.named |= each["parts"]
            else:
                record.trial = each["number"]
                record.of_trial = each["parts"]
        return record

    def save(self, study: optuna.Study) -> None:
        compat.set_study_attr(study, _ATTRIBUTE, {"version": FORMAT_VERSION, **asdict(self)})


def compare(study: optuna.Study, named: Named) -> list[str]:
    """Return the names whose digests differ from the stored ones. A study without results has nothing to lose."""
    return differing(DigestRecord.of(study).named, named) if has_results(study) else []


def store(study: optuna.Study, named: Named) -> None:
    """Record these digests in place of those with the same names. Other names stay."""
    record = DigestRecord.of(study)
    record.named = record.named | named
    record.save(study)


def differ(one: Digests, other: Digests) -> bool:
    return any(one[view] != other[view] for view in one.keys() & other.keys())


def differing(before: Named, now: Named) -> list[str]:
    return [name for name in now if differ(before.get(name, {}), now[name])]


def has_results(study: optuna.Study) -> bool:
    """Tell whether any trial has a score, or may go on from a checkpoint."""
    for trial in study.get_trials(deepcopy=False):
        is_unfinished = not trial.state.is_finished() and bool(TrialRecord.of(trial).folders)
        if is_unfinished or trial.state in (TrialState.COMPLETE, TrialState.PRUNED):
            return True
    return False


def refusal(study_name: str, changed: Sequence[str], before: Named, now: Named) -> StudyRefused:
    """Return the error for a search from Python that does not fit its study."""

    def describe(name: str) -> str:
        return f"{name} (from {before[name][VALUE]} to {now[name][VALUE]})" if VALUE in now[name] else name

    return StudyRefused(
        f"The study {study_name!r} was begun before a change to {' and '.join(map(describe, changed))}, so its "
        "scores cannot be compared with new ones. Pass another study_name to begin a new study, or "
        "allow_changes=True to go on with this one."
    )
