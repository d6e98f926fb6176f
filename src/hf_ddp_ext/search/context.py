"""What the caller of a search can tell it beyond the options that users give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import optuna

from hf_ddp_ext.search.coordinator.direction import Recognizer
from hf_ddp_ext.search.study.digests import Named


@dataclass
class SearchContext:
    """`optimize` knows none of this. Only rank 0's is used."""

    digests: Named = field(default_factory=dict)
    """What the scores of all trials depend on. A stored study is refused if any of it has changed."""
    first: Mapping[str, object] = field(default_factory=dict)
    """The user's own values, to be tried before any are sampled."""
    recognize: Recognizer | None = None
    serve: Callable[[optuna.Study, object], object] | None = None
    """It answers requests of the caller's own kinds."""
    plan: Callable[[optuna.Study], bool] | None = None
    """It queues the next trial in place of a sampler, or returns False if the finished trials call for none."""
    has_table: bool = False
    """The trials print nothing, so a terminal can show a live table of them."""
    is_silent: bool = False
    """The caller says by itself how each trial has ended."""
    total: int | None = None
    """How many trials to expect, where the options do not say."""
    trainings_after: float = 0.0
    """How many whole trainings the caller will run afterwards, for which the scheduler leaves time."""
