"""How trials are described, alike on a search's console, in `hf-ddp study status` and in a report."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial

from hf_ddp_ext.search.study.records import TrialRecord

PAGE_MARK = '<meta name="generator" content="hf-ddp study report">'
"""It stands near the start of a report, so that a push to the Hub can leave that out."""


def best_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the best trial, or the Pareto front of several objectives. It is empty until a trial is complete."""
    if len(study.directions) > 1:
        return study.best_trials
    with suppress(ValueError):
        return [study.best_trial]
    return []


def printable(text: str) -> str:
    """Spell out line ends and control characters, which a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def short(value: object, limit: int = 60) -> str:
    """Return a value as it is shown in one line or one cell."""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return printable(text if len(text) <= limit else f"{text[: limit - 3]}...")


def listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{short(name)}={short(value)}" for name, value in values.items())


def step_of(trial: FrozenTrial) -> int | None:
    """Return the trainer's own step. The steps of the reported values may have been converted, or be none of its."""
    progress = TrialRecord.of(trial).progress
    return progress[0] if progress else trial.last_step


def shown_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
