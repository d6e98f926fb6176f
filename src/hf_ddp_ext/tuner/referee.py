"""On the coordinator: what the trials have shown of the script, and whether their scores can be compared."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import optuna

from hf_ddp_ext.errors import SearchRefused, SetupError
from hf_ddp_ext.search import compat
from hf_ddp_ext.search.study.describe import listed
from hf_ddp_ext.trials.scoring.score_messages import Shape, ShapeOf, Validation

FORMAT_VERSION = 1
_ATTRIBUTE = "hf_ddp_ext:scoring"
_MOST_DIGESTS = 20


@dataclass
class ScoringRecord:
    """A system attribute of the study."""

    version: int = FORMAT_VERSION
    shapes: dict[str, dict[str, Any]] = field(default_factory=dict)
    validation: dict[str, Any] | None = None
    """The `Validation` of the first trial."""
    first_values: dict[str, Any] = field(default_factory=dict)
    exact: list[str] = field(default_factory=list)
    """The digests of the validation sets on which runs with the script's own seeds were scored."""
    reruns: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The verdict's runs, as "SIDE:SEED". Each has a `score`, which is None if it diverged, `rows` and `metrics`."""

    @classmethod
    def of(cls, study: optuna.Study) -> "ScoringRecord":
        stored = compat.study_attrs(study).get(_ATTRIBUTE, {})
        if stored.get("version", FORMAT_VERSION) > FORMAT_VERSION:
            raise SetupError("The study was written by a newer hf_ddp_ext. Upgrade to go on with it.")
        return cls(**stored)

    @classmethod
    def update(cls, study: optuna.Study, **changes: Any) -> None:
        record = cls.of(study)
        if (changed := replace(record, **changes)) != record:
            compat.set_study_attr(study, _ATTRIBUTE, asdict(changed))


class Referee:
    """Answers the scorers' requests. `study` keeps what it learns, also when the trials are the verdict's."""

    def __init__(self, study: optuna.Study) -> None:
        self._study = study

    def forget_script(self) -> None:
        """Call it when the script may have changed."""
        ScoringRecord.update(self._study, shapes={}, validation=None, exact=[])

    def answers(self, request: object) -> bool:
        return isinstance(request, ShapeOf | Validation)

    def serve(self, asking: optuna.Study, request: object) -> object:
        record = ScoringRecord.of(self._study)
        if isinstance(request, ShapeOf):
            if request.learnt:
                ScoringRecord.update(self._study, shapes=record.shapes | {request.key: asdict(request.learnt)})
            return request.learnt or Shape(**record.shapes.get(request.key, {}))
        assert isinstance(request, Validation)
        values = asking.get_trials(deepcopy=False)[request.trial].params if asking is self._study else {}
        if record.validation is None:
            ScoringRecord.update(self._study, validation=asdict(request), first_values=values)
        first = Validation(**record.validation) if record.validation else request
        has_moved = request.has_other_rows_than(first) or bool(request.exact and request.exact not in record.exact)
        if request.has_fresh_seed and has_moved:
            return False
        self._refuse_if_unlike(first, request, record.first_values, values)
        ScoringRecord.update(self._study, exact=list(dict.fromkeys([*record.exact, request.exact]))[:_MOST_DIGESTS])
        return True

    def _refuse_if_unlike(
        self, first: Validation, new: Validation, first_values: dict[str, Any], values: dict[str, Any]
    ) -> None:
        differing = {name: value for name, value in values.items() if first_values.get(name) != value}
        which = f"The run with {listed(differing)}" if differing else "This run"
        if new.has_other_rows_than(first):
            counts = f" ({new.count} rows against {first.count})" if new.count != first.count else ""
            raise SearchRefused(
                f"{which} has other validation rows than the first{counts}, so their scores cannot be compared. Let "
                "all runs evaluate on the same rows: leave out a value that chooses them, and seed the split."
            )
        is_comparable = first.tokenizer.isdigit() == new.tokenizer.isdigit()
        if first.tokenizer and new.tokenizer and is_comparable and first.tokenizer != new.tokenizer:
            raise SearchRefused(
                f"{which} has another tokenizer than the first, and a loss for each token cannot be compared across "
                "tokenizers. Choose a metric that does not depend on the tokens, such as an accuracy."
            )
