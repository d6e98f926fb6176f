"""What we record about a study and each of its trials, in the system attribute "hf_ddp_ext", which Optuna ignores.

The names of the fields are those in the storage. A field that has its default is not stored.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

import optuna
from optuna.trial import FrozenTrial

from hf_ddp_ext.search import compat

FORMAT_VERSION = 2
ATTRIBUTE = "hf_ddp_ext"

R = TypeVar("R", "TrialRecord", "StudyRecord")


@dataclass
class TrialRecord:
    """One trial's owner, files and tries."""

    job: str | None = None
    """The id of the job that runs it. A plain Optuna worker's trial has none."""
    asked: int | None = None
    """Which of that job's trials it is."""
    token: str | None = None
    """It marks the trial's folders, and stays the same when the trial runs again."""

    folders: list[str] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)
    """The `output_dir` of those folders, where the search does not know it in advance."""
    strangers: list[str] = field(default_factory=list)
    """Checkpoints in those folders that belong to another study. Only format 1 has any."""
    best: list[Any] | None = None
    """The path of the weights that were scored, and the host and the rank that wrote them."""
    keeps_model_in: str | None = None
    """The `output_dir` under which it has kept a copy of its weights, as the best so far."""
    arguments: list[str] = field(default_factory=list)
    """The names that its `hp_space` has returned."""
    built: dict[str, str] = field(default_factory=dict)
    """Digests of the model that its `model_init` has built, by which the rebuilt winner is checked."""

    runs: dict[str, str] = field(default_factory=dict)
    """The ids or folders of its runs in loggers."""

    progress: list[int] | None = None
    """The step that its trainer has reached, and the last one."""
    command: str | None = None
    """In a sweep, the command that repeats it, without secrets."""
    weights: str | None = None
    """In a sweep, a digest of the weights that it ended with."""
    measures: dict[str, Any] = field(default_factory=dict)
    """In a sweep, the `Measures` that the tuner and the verdict go by."""

    retry_of: int | None = None
    reported: dict[str, float] = field(default_factory=dict)
    """The intermediate values of the earlier tries, by step."""
    deaths: int = 0
    """How many tries it has used up."""
    replaced: bool = False
    """It was interrupted, and runs again under another number."""
    spared: bool = False
    """Its job ended because of another trial."""
    given_up: str | None = None
    """Why it must not run again."""

    paused: bool = False
    scheduled: dict[str, Any] = field(default_factory=dict)
    """Its place in the scheduler's work, which `halving/wave.py` describes."""

    @classmethod
    def of(cls, trial: FrozenTrial) -> "TrialRecord":
        return _read(cls, trial.system_attrs.get(ATTRIBUTE, {}), f"Trial {trial.number}")

    @classmethod
    def update(cls, study: optuna.Study, trial: compat.AnyTrial, **changes: Any) -> None:
        record = cls(**vars(cls.of(compat.frozen(study, trial))) | changes)
        compat.set_attrs(study, trial, {}, {ATTRIBUTE: as_stored(record)})


@dataclass
class StudyRecord:
    """What the first job decided for all later ones, and what has been found."""

    scales_steps: bool | None = None
    """False for a study whose earlier trials reported plain step numbers."""
    steps_per_epoch: int | None = None
    """The steps by which all trials count an epoch."""
    setup: dict[str, str] | None = None
    """The fixed arguments, in a study whose `DigestRecord` has format 1."""
    score: dict[str, Any] | None = None
    """The `Goal` of the score."""
    direction_is_assumed: bool = False
    turned_to: str | None = None
    baseline: dict[str, Any] | None = None
    """The values of the trial that stands for the user's own settings."""
    verdict: dict[str, Any] | None = None
    """The `Verdict` on the best trial, from fresh seeds."""
    advice: dict[str, Any] | None = None
    """The `command` that we advise, its `digest`, the `trial` that has its values, and the `best` one at that time."""
    final_run: dict[str, Any] | None = None
    """The `FinalRecord` of the last final run."""
    no_winner: str | None = None
    """Why the scores say nothing about the values."""

    @classmethod
    def of(cls, study: optuna.Study) -> "StudyRecord":
        return _read(cls, compat.study_attrs(study).get(ATTRIBUTE, {}), "The study")

    @classmethod
    def update(cls, study: optuna.Study, **changes: Any) -> None:
        compat.set_study_attr(study, ATTRIBUTE, as_stored(cls(**vars(cls.of(study)) | changes)))


def _read(cls: type[R], stored: Mapping[str, Any], owner: str) -> R:
    if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise ValueError(f"{owner} was written by a newer hf_ddp_ext. Upgrade to go on with this study.")
    return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})


def as_stored(record: R) -> dict[str, Any]:
    defaults = vars(type(record)())
    changed = {name: value for name, value in asdict(record).items() if value != defaults[name]}
    return {"version": FORMAT_VERSION, **changed}
