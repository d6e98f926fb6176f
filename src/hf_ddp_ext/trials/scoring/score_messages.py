"""What a scorer is asked for and what it finds, as plain values. It imports no torch."""

from dataclasses import dataclass, field
from typing import Literal

from hf_ddp_ext.search.metric import Metric


@dataclass
class TrainerFacts:
    """What a trainer that is about to train shows of itself."""

    in_use: dict[str, list[float | str]] = field(default_factory=dict)
    """By their fields' names, the values that `tune` may change. "learning_rate" has all of the optimizer's rates."""
    has_own_optimizer: bool = False
    usual_rate: float | None = None
    """The rate that suits most trainings of this kind, if it is Adam on a pretrained model."""
    steps: int = 0
    global_batch: int = 0
    eval_batch: int = 8
    """A batch size at which an evaluation is sure to fit in memory."""
    default_metric: str = "eval_loss"
    declared: dict[str, bool] = field(default_factory=dict)
    """The metrics of which the trainer says whether greater is better."""
    validation_sets: list[str] | None = None
    """The names of its validation sets if it has several, and None if it has none."""
    why_no_holdout: str | None = None
    trains_on_validation: bool = False
    gives_no_loss: bool = False
    learns_from_rewards: bool = False
    uses_vllm_server: bool = False
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    """The fingerprint of its data and its model."""


@dataclass
class Shape:
    """What earlier trials have shown of how a script comes to its score."""

    ends: Literal["training", "evaluation", "script"] | None = None
    """After what the score is complete. It is None until a trial has run to the script's end."""
    trains_once: bool = False
    has_unseen_validation: bool = False
    has_own_validation: bool = False
    """It evaluates on data that its first trainer was not given, so no rows are held out."""
    split_follows_seed: bool = False
    """Its validation rows are drawn from torch's global generator, so a fresh seed counts only from `train()` on."""


@dataclass
class ScoreRequest:
    """How one run is to be scored."""

    metric: Metric
    eval_batch: int
    shape: Shape = field(default_factory=Shape)
    stops_early: bool = False
    """A pruner or the scheduler needs the metric in each evaluation."""
    watches_weights: bool = False
    """The run ends as soon as it has diverged."""
    looks_early: bool = False
    """It is also evaluated after a quarter and after half of its steps."""
    wants_untrained: bool = False
    wants_rows: bool = False
    fresh_seed: int = 0
    """What is added to the script's own seeds."""


@dataclass
class Measures:
    """What a trial has measured beside its score. It is stored in the trial's record."""

    rows: list[float] | None = None
    """The score of each validation row, or block of rows. It is empty if the metric has none, and None if unasked."""
    row_count: int = 0
    loss: float | None = None
    curve: list[list[float | None]] = field(default_factory=list)
    """For each evaluation during the training: the share of its steps, the metric and the loss."""
    untrained: float | None = None
    untrained_loss: float | None = None
    untrained_rows: list[float] = field(default_factory=list)
    has_diverged: bool = False
    held_out: int = 0


@dataclass
class Score:
    """A run's result."""

    value: float | None
    metrics: dict[str, float]
    shape: Shape
    validation: str = ""
    """A digest of the rows that it was scored on."""
    must_repeat: bool = False
    """It has no value yet, and must run again with this shape."""


@dataclass
class Validation:
    """Digests of a validation set. A trial sends them to the coordinator, which raises if they are other rows.

    The answer is False if the rows have moved with a fresh seed.
    """

    count: int
    columns: dict[str, str] = field(default_factory=dict)
    """The digests of the columns that do not depend on how rows are tokenised or cut."""
    telling: list[str] = field(default_factory=list)
    """The columns in which most rows differ from each other."""
    exact: str = ""
    """A digest of all columns, or nothing if there was no time to read all rows."""
    tokenizer: str = ""
    """A digest of the tokenizer, if the score is a loss for each token."""
    trial: int = 0
    has_fresh_seed: bool = False

    def has_other_rows_than(self, other: "Validation") -> bool:
        """Return True only on proof."""
        equal = {name: digest == other.columns[name] for name, digest in self.columns.items() if name in other.columns}
        is_known_by_a_column = any(equal.get(name) for name in self.telling)
        return self.count != other.count or not (all(equal.values()) or is_known_by_a_column)


@dataclass
class ShapeOf:
    """Asks the coordinator for the shape that is known under a key, after adding what a trial has `learnt`."""

    key: str
    learnt: Shape | None = None
