"""What an agent and its child say to each other."""

from dataclasses import dataclass, field
from typing import Literal

from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.undo.recorder import Writer
from hf_ddp_ext.search.messages import Order
from hf_ddp_ext.search.worker.hub_lookups import Answers
from hf_ddp_ext.trials.scoring.score_messages import Score, ScoreRequest, TrainerFacts


@dataclass
class ProbeRun:
    """A run that ends at the first `train()`, to learn what the script takes and check the values against that."""

    withheld: list[str] = field(default_factory=list)
    """The names that keep the script's own values."""
    samples: list[dict[str, Value]] = field(default_factory=list)
    """Values to try on the script's parsers."""


@dataclass
class TrialRun:
    """A run that is scored, and whose changes to files are undone."""

    order: Order
    request: ScoreRequest
    is_side_by_side: bool
    may_widen: bool


@dataclass
class FinalRun:
    """The run that does what the printed command does."""

    request: ScoreRequest


@dataclass
class ChildTask:
    """One run of a script."""

    script: Script
    arguments: list[str]
    values: dict[str, Value]
    kind: ProbeRun | TrialRun | FinalRun
    folder: str
    """The run's own, for its output and for what it has written."""
    study_dir: str
    began: float
    """When the command started, by `time.time()`."""
    storage: str = ""
    """The file or the database that holds the study."""
    given: list[str] = field(default_factory=list)
    """The names of the values that stand among the arguments already."""
    output_dir: str | None = None
    """It is given to a script that has a flag for it."""
    stands_in_for: int = 1
    needs_launcher: bool = False
    """Even one rank gets a launcher's variables."""
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables that the sweep file sets."""
    hub_answers: Answers = field(default_factory=dict)
    """What the Hub has told the probe."""


@dataclass
class Surroundings:
    """What an agent adds to a task for its own child."""

    variables: dict[str, str]
    devices: dict[str, str]
    """The variables that give the run its share of the host's devices, if it has only a share."""
    writer: Writer
    loaded_with: dict[str, str] = field(default_factory=dict)
    """The variables of the script's own that were set when its libraries were loaded."""


@dataclass
class Findings:
    """What a probe has learnt."""

    trainer: TrainerFacts = field(default_factory=TrainerFacts)
    routes: dict[str, str] = field(default_factory=dict)
    own: dict[str, dict[str, Value]] = field(default_factory=dict)
    """By route, the script's own values, where they are plain ones."""
    places: dict[str, str] = field(default_factory=dict)
    """Where the user has written each of those."""
    has_output_flag: bool = False
    output_dir: str = ""
    switches: list[str] = field(default_factory=list)
    """The flags that take no value."""
    resumes_from: str | None = None
    """The checkpoint of an earlier run from which the script would go on."""
    hub_answers: Answers = field(default_factory=dict)

    def own_value(self, name: str) -> Value:
        """Return the script's own value, on the first route that has this name."""
        return next((values[name] for values in self.own.values() if name in values), None)


@dataclass
class Waiting:
    """What a child is waiting for. Its agent shows that, and sends no answer."""

    text: str


@dataclass
class ChildResult:
    """How a child has ended."""

    end: Literal["complete", "pruned", "paused", "preempted", "failed", "restart"]
    score: Score | None = None
    metrics: dict[str, float] | None = None
    progress: tuple[int, int] | None = None
    report: Report | None = None
    findings: Findings | None = None
    early_variables: dict[str, str] = field(default_factory=dict)
    """With "restart": what the script has put into the environment before it imported a library that was loaded."""
    cannot_fork: bool = False
    """With "restart": a library that was loaded has initialised CUDA, or hides a module of the script's own."""
    files: "FileUse | None" = None
    written: list[str] = field(default_factory=list)
    """What the final run has written since it began to train, with its model's weights first."""


@dataclass
class FileUse:
    """The project's files that a run's score depends on. The coordinator raises if one has been edited."""

    read: list[str]
    rewritten: list[str]
    """Those that the script itself changes, which is no edit."""
