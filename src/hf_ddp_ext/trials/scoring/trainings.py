"""The trainings of one run, and which of them make its score."""

import weakref
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.evaluation.metrics import Metrics
from hf_ddp_ext.trials.checks.row_hashes import RowHashes
from hf_ddp_ext.trials.scoring import rows
from hf_ddp_ext.trials.scoring.score_messages import Validation


class Rows:
    """A data set, whose rows are hashed only if a question needs them."""

    def __init__(self, data: Loader) -> None:
        self.data = data
        self.count = rows.count(data)

    @cached_property
    def hashes(self) -> RowHashes | None:
        return rows.read(self.data)

    @cached_property
    def digests(self) -> Validation:
        return rows.describe(self.data, self.hashes)

    def are(self, other: "Rows") -> bool:
        if self.data is other.data:
            return True
        return self.count == other.count and bool(self.digests.exact) and self.digests.exact == other.digests.exact


@dataclass(eq=False)
class Training:
    """One call of `train()`. It keeps no model alive."""

    model: "weakref.ref[nn.Module]"
    untrained: str
    """A digest of the weights that it began with."""
    rows: Rows
    earlier: "Training | None"
    """The training whose model this one has gone on with."""
    trained: str = ""
    validation: Rows | None = None
    metrics: Metrics = field(default_factory=dict)
    """Those of its model on the validation rows."""
    by_row: list[float] = field(default_factory=list)
    own_score: float | None = None
    """The score at the end of the training, if it was known then."""
    later_scores: list[tuple[float, bool]] = field(default_factory=list)
    """Each score that the script's evaluations gave afterwards, and whether it was plainly of the trained weights."""

    def has_seen(self, validation: Rows) -> bool:
        if self.rows.data is validation.data or rows.has_seen(self.rows.hashes, validation.hashes):
            return True
        return self.earlier is not None and self.earlier.has_seen(validation)

    def is_of(self, model: nn.Module, weights: str) -> bool:
        """Tell whether a model is this training's, although the script may have loaded it again or averaged it."""
        if weights == self.trained:
            return True
        own = self.model()
        is_same = own is not None and any(each is own for each in model.modules())
        return is_same and weights != self.untrained

    def is_refit_of(self, other: "Training") -> bool:
        """Tell by the numbers alone that it trains on all of another's rows, for data that cannot be compared."""
        return other.validation is not None and 0 < other.validation.count == self.rows.count - other.rows.count


def making_the_score(scored: list[Training]) -> list[Training]:
    """Return the folds, or else the last training. All have a score on rows that their model has not seen."""
    last_of_each: list[Training] = []
    for training in reversed(scored):
        if not any(_validation(training).are(_validation(each)) for each in last_of_each):
            last_of_each.insert(0, training)
    return [each for each in last_of_each if each is scored[-1] or _are_folds(each, scored[-1])]


def _are_folds(one: Training, other: Training) -> bool:
    """Tell whether two trainings divide the same rows. Stages may have a validation set each, too."""
    if other.earlier is not None:
        return False
    sizes = {each.rows.count + _validation(each).count for each in (one, other)}
    return len(sizes) == 1 or other.has_seen(_validation(one))


def _validation(training: Training) -> Rows:
    assert training.validation is not None
    return training.validation
