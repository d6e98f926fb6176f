"""What an agent and its child say to each other."""

from dataclasses import dataclass, field
from typing import Literal

from hf_ddp_ext.monitor.report import Report
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep_file.metric import Metric
from hf_ddp_ext.search.messages import Order


@dataclass
class Probe:
    """A run that ends at the first `train()`, to learn what the script takes and check the values against that."""

    withheld: list[str]
    """The names that keep the script's own values."""
    samples: list[dict[str, Value]]
    """Values to try on the script's parsers."""


@dataclass
class Trial:
    """A run that is scored."""

    order: Order
    root: str
    folder: str
    """The name of the trial's own folder in `root`."""
    metric: Metric
    outputs: list[str]
    """The files in the project that earlier runs have written after their training began."""
    sweep_began: float
    stops_early: bool = False
    looks_early: bool = False
    evaluates_itself: bool = False
    """An earlier trial has shown that the script evaluates on the validation data after training."""
    keeps_model: Literal["if best", "always", "never"] = "if best"
    fresh_seed: int | None = None
    """The seed of the order and the dropout, for a run of the verdict."""


@dataclass
class Final:
    """The run that leaves the winner's files. It loads the weights in `models` in place of training."""

    models: list[str]
    root: str


@dataclass
class Task:
    """One run of a script."""

    script: Script
    arguments: list[str]
    values: dict[str, Value]
    kind: Probe | Trial | Final
    log: str
    """The file for its output. Ranks other than 0 add their number."""
    given: list[str] = field(default_factory=list)
    """The names of the values that stand among the arguments already."""
    output_dir: str | None = None
    """It is given to a script that has a flag for it."""
    stands_in_for: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    """Environment variables that the sweep file sets."""


@dataclass
class Findings:
    """What a probe has learnt."""

    routes: dict[str, str] = field(default_factory=dict)
    own: dict[str, dict[str, Value]] = field(default_factory=dict)
    """By route, the script's own values, where they are plain ones."""
    output_flag: str | None = None
    """The value of the script's flag for its output folder, or "" if that has none."""
    output_dir: str = ""
    global_batch: int = 0
    rates: list[float] = field(default_factory=list)
    """Those of an optimizer that the script has built itself."""
    best_metric: tuple[str, bool] | None = None
    """`metric_for_best_model` and `greater_is_better`."""
    has_eval_dataset: bool = False
    evaluates_other_data: bool = False
    """Its text has a call of `evaluate` with data."""
    switches: list[str] = field(default_factory=list)
    """The flags that take no value."""
    why_no_holdout: str | None = None
    """Why no training rows can stand in for validation data."""
    lora: dict[str, int] = field(default_factory=dict)


@dataclass
class Result:
    """How a child has ended."""

    end: Literal["complete", "pruned", "paused", "preempted", "failed", "restart"]
    score: float | None = None
    metrics: dict[str, float] | None = None
    progress: tuple[int, int] | None = None
    report: Report | None = None
    findings: Findings | None = None
    early_variables: dict[str, str] = field(default_factory=dict)
    """With "restart": what the script has put into the environment before it imported a library that was loaded."""
    cannot_fork: bool = False
    """With "restart": a library has initialised CUDA as it was loaded."""
    read: list[str] = field(default_factory=list)
    """The project's files that the score depends on."""
    made: list[str] = field(default_factory=list)
    """Those that it wrote before training, such as caches."""
    held_out: int = 0
    drew_unseeded: bool = False
    evaluates_itself: bool = False
    model_folder: str | None = None


@dataclass
class Writing:
    """A trial asks to write a file that all trials share. The answer is False while another trial must finish first."""

    number: int
    path: str
    in_training: bool
    is_folder: bool


@dataclass
class Reading:
    """A trial is about to read a file. The answer is whether another run has left it there as a result."""

    number: int
    path: str


@dataclass
class Inputs:
    """A run has ended. The coordinator raises if a file that it read has been edited since the study began."""

    read: list[str]
    made: list[str]
    held_out: int = 0
    drew_unseeded: bool = False
