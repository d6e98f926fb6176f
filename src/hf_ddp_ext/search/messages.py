"""What the groups of ranks and the coordinator say to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.search.goals import Goal
from hf_ddp_ext.search.study.effects import OwnRates
from hf_ddp_ext.search.study.folders import Folder, PausedState


@dataclass
class Order:
    """The coordinator gives a group a trial."""

    number: int
    key: str
    """It names this try of this trial within the job."""
    directions: list[str]
    token: str
    """It marks the trial's folders as its own, and stays the same when the trial is tried again."""
    folders: list[str] = field(default_factory=list)
    """The folders of earlier tries, relative to `output_dir`."""
    foreign_checkpoints: list[str] = field(default_factory=list)
    """Checkpoints in those folders that belong to another study, as format 1 recorded them."""
    reported: dict[str, float] = field(default_factory=dict)
    """The intermediate values of earlier tries, by step."""
    scales_steps: bool = True
    """False for a study whose earlier trials reported plain step numbers."""
    losers: list[Folder] = field(default_factory=list)
    """Folders whose checkpoints nothing needs any more."""
    beaten: list[Folder] = field(default_factory=list)
    """Folders that hold the weights of a trial that is no longer the best."""
    wants_inputs: bool = False
    """The coordinator wants to hear what the trial trains on, if it is presharded or the study `is_stored`."""
    is_stored: bool = False
    segment: "Segment | None" = None
    """It is None without the scheduler."""
    stale: list[PausedState] = field(default_factory=list)
    """Paused states that nothing needs any more."""
    runs: dict[str, str] = field(default_factory=dict)
    """The runs that its earlier tries and segments have opened in loggers."""
    groups: int = 1
    """How many groups run it together."""
    wide: list[int] | None = None
    """All the ranks that run the trial, if several groups join for it."""


@dataclass
class Segment:
    """The part of a trial that lies before its next pause."""

    rung: int
    """The next rung at which the scheduler wants a score."""
    kept: int | None
    """The rung whose paused state the trial goes on from. Without one, it trains its earlier segments again."""
    rules: int
    """The version of the rules by which its wave places the rungs."""


@dataclass
class TrialEnd:
    """How a trial ended."""

    end: Literal["complete", "pruned", "failed", "preempted", "paused"]
    values: list[float] | str = field(default_factory=list)
    """The objective's values, or a description of what it returned in their place."""
    metrics: Mapping[str, object] | None = None
    best_checkpoint: tuple[str, str, int] | None = None
    """Its path from `output_dir`, and the host and rank that wrote it."""
    report: Report | None = None
    progress: tuple[int, int] | None = None
    """The step that its trainer reached, and the last one."""
    key: str = ""


@dataclass
class NextTrial:
    """A group is free. The answer is an `Order`, an `AskLater`, or None when the search is over."""

    group: int
    family: str
    """The name under which the group hears that a trial is cancelled."""
    outcome: TrialEnd | None


@dataclass
class AskLater:
    """There is no work now. Ask again when the count of changes has passed this one, or after `seconds`."""

    changes: int = 0
    seconds: float | None = None


Verdict = Literal["go on", "save and pause", "pause"]


@dataclass
class RungReached:
    """A trial has its score at a rung, or at several that fall on one step. The answer is a `Verdict`."""

    number: int
    rungs: int
    """How many rungs it has now reached."""
    score: float
    seconds_left: float
    """How long the rest of its training would take."""
    state_bytes: int
    can_widen: bool
    keeps_best: bool = False
    """It will end with the weights of its best evaluation, so that one is its score so far."""


@dataclass
class TrialCall:
    """A rank calls a method of its trial, or reads an attribute."""

    number: int
    name: str
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)


@dataclass
class StudyCall:
    """A rank calls a method of the study, or reads an attribute."""

    name: str
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)


Finding = Goal | OwnRates
"""What a trial has found out about the search. The coordinator raises if that rules out a true result."""
