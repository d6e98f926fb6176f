"""What a study knows of the final run of `sweep` or `tune`."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

import optuna

from hf_ddp_ext.search.study.records import StudyRecord


@dataclass
class FinalRecord:
    """It is stored in the study's record when the run begins, and again when it has ended."""

    digest: str
    """Of its command and its script."""
    began: float
    has_ended: bool = False
    score: str | None = None
    """As text, since JSON has no NaN."""
    has_other_rows: bool = False
    """It was scored on other rows than the trials."""
    model: str | None = None
    files: dict[str, list[int]] = field(default_factory=dict)
    """The `stamp` of what it has written, with the model's weights first."""

    @classmethod
    def of(cls, study: optuna.Study) -> "FinalRecord | None":
        stored = StudyRecord.of(study).final_run
        return cls(**stored) if stored else None

    def is_intact(self) -> bool:
        """Tell whether the model is still the one that this run wrote, or if it wrote none, whether its files exist."""
        weights = list(self.files.items())[:1]
        if self.model:
            return all(stamp(path) == known for path, known in weights)
        return all(map(os.path.exists, self.files))


def stamp(path: str) -> list[int]:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns]
    return []
