"""What a command has found, as `result.json` and as a short `result.md` for a pull request."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna

from hf_ddp_ext import masking
from hf_ddp_ext.search.study.describe import printable, short
from hf_ddp_ext.tuner.reruns import Side, runs_of
from hf_ddp_ext.tuner.verdict import Verdict

FORMAT_VERSION = 1
FILES = ("result.json", "result.md")
_BOOKKEEPING = re.compile(r"epoch|total_flos|learning_rate|grad_norm|.*_(runtime|per_second|time|num_tokens)")
_MOST_METRICS = 12


@dataclass
class SideResult:
    """One side's values, its scores by seed, and the means of its other metrics."""

    values: dict[str, Any]
    scores: list[float | None]
    """The first is that of the script's own seed. None stands for a run that diverged."""
    metrics: dict[str, float]
    command: str | None = None

    @classmethod
    def of(cls, study: optuna.Study, side: Side, names: Mapping[str, object], command: str | None) -> "SideResult":
        """Return a side's results. `names` are the values to show, of which it may have only the script's own."""
        runs = runs_of(study, side)
        if not runs and side.trial and side.trial.value is not None:
            runs = [{"score": side.trial.value, "metrics": side.trial.user_attrs.get("metrics", {})}]
        logs = [run["metrics"] for run in runs if run.get("metrics")]
        logged = dict.fromkeys(name for each in logs for name in each)
        known = [name for name in logged if all(type(each.get(name)) is float for each in logs)]
        metrics = {name: fmean(each[name] for each in logs) for name in known if not _BOOKKEEPING.fullmatch(name)}
        values = {name: side.own_values[name] for name in names if name in side.own_values} | dict(side.values)
        return cls(without_secrets(values), [run["score"] for run in runs], metrics, command)


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: masking.MASK if masking.is_secret(name, value) else value for name, value in values.items()}


@dataclass
class Result:
    """A command's result. `values` and `command` are those that we advise, and `places` says where to write each."""

    metric: str
    goal: str | None
    verdict: Verdict | None = None
    values: dict[str, Any] = field(default_factory=dict)
    command: str | None = None
    model: str | None = None
    final_score: float | None = None
    sides: dict[str, SideResult] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        stored = json.loads(json.dumps(asdict(self), default=str), parse_constant=str)  # JSON has no infinity
        for name, text in zip(
            FILES, (json.dumps({"version": FORMAT_VERSION, **stored}, indent=2), self.as_markdown()), strict=True
        ):
            (folder / name).write_text(f"{text}\n", encoding="utf-8", errors="backslashreplace")

    def as_markdown(self) -> str:
        parts = [f"**{_text(self.verdict.sentence)}**"] if self.verdict else []
        parts += [self._table()] if self.sides else []
        if self.final_score is not None:
            model = f", and its model is in {_code(self.model)}" if self.model else ""
            parts.append(f"The final run scored {self.final_score:.6g}{model}.")
        if self.command:
            fence = "`" * max(3, _longest_backticks(self.command) + 1)
            parts.append(f"{fence}sh\n{self.command}\n{fence}")
        if self.places:
            lines = [f"- {_code(f'{name} = {self.values[name]}')} at {_code(at)}" for name, at in self.places.items()]
            parts.append("\n".join(["To keep these values, write them here:", "", *lines]))
        return "\n\n".join([*parts, *map(_text, self.remarks)])

    def _table(self) -> str:
        sides = list(self.sides.values())
        rows = [["", *self.sides], ["---"] * (len(sides) + 1)]
        if len({side.command for side in sides}) > 1 and not any(side.values for side in sides):
            rows.append(["command", *(_code(side.command or "") for side in sides)])
        for name in dict.fromkeys(name for side in sides for name in side.values):
            rows.append(
                [_code(name), *(_code(side.values[name]) if name in side.values else "its own" for side in sides)]
            )
        scores = [", ".join("diverged" if each is None else short(each) for each in side.scores) for side in sides]
        rows.append([f"{_code(self.metric)} by seed", *scores])
        others = dict.fromkeys(name for side in sides for name in side.metrics if name != self.metric)
        for name in list(others)[:_MOST_METRICS]:
            rows.append([_code(name), *(short(side.metrics.get(name, math.nan)) for side in sides)])
        return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _text(text: str) -> str:
    """Escape what Markdown, or a forge's mentions and links, would act on. An underscore inside a word is harmless."""
    escaped = re.sub(r"[\\`*\[\]<>&#|~$!]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(text))
    return re.sub(r"(@|://|www\.)", "\\1\u200b", escaped)


def _code(value: object) -> str:
    text = printable(str(value))
    fence = "`" * (_longest_backticks(text) + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
