"""A sweep file, in the format of Weights & Biases. Reading one imports neither torch nor Optuna."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.sweep_file import document, parameters
from hf_ddp_ext.runner.sweep_file.command import Command
from hf_ddp_ext.runner.sweep_file.document import Section
from hf_ddp_ext.runner.sweep_file.parameters import Choices, Parameter
from hf_ddp_ext.search.metric import Metric

_MOST_BANDS = 64
_KEYS = (
    *("method", "parameters", "metric", "program", "command", "early_terminate", "run_cap", "name", "start"),
    *("description", "entity", "project"),  # these describe a sweep, and change nothing in it
)


@dataclass
class Hyperband:
    """The settings under `early_terminate`. An iteration is one logging of the metric."""

    bands: list[int]
    """The iterations at which trials are judged."""
    eta: float
    is_strict: bool


@dataclass
class SweepFile:
    """Everything that a sweep file says."""

    name: str
    method: str
    parameters: dict[str, Parameter]
    metric: Metric
    command: Command
    hyperband: Hyperband | None
    run_cap: int | None
    start: dict[str, Value] = field(default_factory=dict)
    """The values of the first trial."""

    @property
    def constants(self) -> dict[str, Value]:
        return {name: each.restore(each.at(0)) for name, each in self.parameters.items() if is_constant(each)}  # type: ignore[arg-type]

    @property
    def searched(self) -> dict[str, Parameter]:
        return {name: each for name, each in self.parameters.items() if not is_constant(each)}


def is_constant(parameter: Parameter) -> bool:
    return isinstance(parameter, Choices) and parameter.size == 1


def read(path: Path) -> SweepFile:
    try:
        if path.suffix == ".py":
            raise SweepFileError("This is a script. The sweep file comes first: hf-ddp sweep SWEEP.yaml SCRIPT.")
        return _read(Section(document.load(path), "", _KEYS), path)
    except SweepFileError as error:
        raise SweepFileError(f"{path}: {error}") from None


def _read(top: Section, path: Path) -> SweepFile:
    method = top.choice("method", ("grid", "random", "bayes"))
    if not (listed := list(parameters.read(top.values["parameters"])) if "parameters" in top else []):
        raise top.wrong("parameters", "at least one name with its values")
    found = dict(listed)
    for name, parameter in listed:
        if found[name] is not parameter:
            raise SweepFileError(f"The parameter {name!r} stands twice. Keep one.")
        if method == "grid" and parameter.size is None:
            raise SweepFileError(
                f"A grid cannot walk the values of {name!r}. List its values, give it the distribution q_uniform, "
                "or use the method random or bayes."
            )
        if name in ("output_dir", "output-dir") and not is_constant(parameter):
            raise SweepFileError(f"{name} cannot be searched: it changes no score.")
        if name in ("token", "hub_token", "hub-token") and not is_constant(parameter):
            raise SweepFileError(f"{name} cannot be searched, since the study would store its values. Give it one.")
    command = Command.read(top)
    if (script := command.script) and not script.is_module and not os.path.exists(script.name):
        beside = path.parent / script.name
        command.script = Script(str(beside)) if os.path.exists(beside) else script
    return SweepFile(
        top.text("name") if "name" in top else path.stem,
        method,
        found,
        _metric(top),
        command,
        _hyperband(top),
        top.whole("run_cap", above=0) if "run_cap" in top else None,
        _start(top, found),
    )


def _start(top: Section, searched: dict[str, Parameter]) -> dict[str, Value]:
    start = top.values.get("start", {})
    if not isinstance(start, dict) or not all(name in searched and searched[name].holds(start[name]) for name in start):  # type: ignore[arg-type]
        raise top.wrong("start", "names from parameters, each with a value in its range")
    return start


def _metric(top: Section) -> Metric:
    if "metric" not in top:
        return Metric()
    section = Section(top.values["metric"], "metric", ("name", "goal", "target"))
    goal = section.choice("goal", ("minimize", "maximize")) if "goal" in section else None
    target = section.number("target") if "target" in section else None
    return Metric(section.text("name"), goal, target)


def _hyperband(top: Section) -> Hyperband | None:
    if "early_terminate" not in top:
        return None
    keys = ("type", "min_iter", "max_iter", "s", "eta", "strict")
    section = Section(top.values["early_terminate"], "early_terminate", keys)
    section.choice("type", ["hyperband"])
    eta = section.number("eta", 3, above=1)
    if not isinstance(is_strict := section.values.get("strict", False), bool):
        raise section.wrong("strict", "true or false")
    end = section.whole("max_iter", above=1) if "max_iter" in section else math.inf
    if "s" in section and end < math.inf:
        bands = [end / eta**power for power in range(1, min(section.whole("s", above=0), _MOST_BANDS) + 1)]
    elif "min_iter" in section:
        bands = [section.whole("min_iter", above=0) * min(eta, 1000) ** power for power in range(_MOST_BANDS)]
    else:
        raise SweepFileError("early_terminate needs min_iter, or max_iter and s.")
    return Hyperband(sorted({int(band) for band in bands if 1 <= band < end}), eta, is_strict)
