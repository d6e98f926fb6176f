"""The names by which a script's learning rate, and the few other values that matter, can be set.

A value is set where the user has written it, so that folder names and saved configs follow. A name is believed only
when a probe with another value for it has shown that the trainer gets that value.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.log import nearest
from hf_ddp_ext.runner.script import routes
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.task import Findings

Probe = Callable[[Mapping[str, Value]], Findings | None]

_RATE = re.compile(r"(^|[._-])(lr|learning[_-]?rate|rate|step[_-]?size)($|[._-])", re.IGNORECASE)
_MOST_CANDIDATES = 12
_USUAL_NAMES = {
    "num_train_epochs": r"(n(um)?_)?(train(ing)?_)?epochs?",
    "max_steps": r"(max|n|num|total)?_?(train(ing)?_)?steps",
    "gradient_accumulation_steps": r"(grad(ient)?_)?acc(um(ulation)?)?(_steps)?",
    "warmup_steps": r"(num_)?warm_?up(_steps)?",
    "weight_decay": r"weight_decay|wd",
    "beta": r"(dpo_)?beta",
    "LoraConfig.r": r"(lora_)?(r|rank|dim)",
    "LoraConfig.lora_alpha": r"(lora_)?alpha",
}


def _written_numbers(findings: Findings) -> dict[str, float]:
    """Return the numbers that the user has written in a flag, a config, a constant or a class of their own."""
    found: dict[str, tuple[str, float]] = {}
    for route, values in findings.own.items():
        for name in values:
            value = findings.own_value(name)
            if type(value) in (int, float) and (route != routes.FIELD or "." in name):
                found.setdefault(name.replace("-", "_"), (name, value))  # type: ignore[arg-type]
    return dict(found.values())


def _as_field(findings: Findings, field: str) -> str:
    """Return a name that reaches a field, although the script may have a constant or a flag of the same name."""
    is_hidden = any(field in values for route, values in findings.own.items() if route != routes.FIELD)
    return f"TrainingArguments.{field}" if is_hidden and "." not in field else field


def rates(findings: Findings, probe: Probe, script: str, named: Sequence[str]) -> dict[str, float]:
    """Return the names that set the optimizer's rates, with the script's own values. `named` are the user's choice."""
    in_use = [float(rate) for rate in findings.trainer.in_use["learning_rate"]]
    if named:
        return {name: _own_rate(findings, name, script) for name in named}
    numbers = _written_numbers(findings)
    candidates = {name: value for name, value in numbers.items() if _RATE.search(name) and 0 < value < 1}
    candidates |= {name: value for name, value in numbers.items() if value in in_use and isinstance(value, float)}
    if found := _followed(dict(list(candidates.items())[:_MOST_CANDIDATES]), in_use, probe):
        return found
    field = {_as_field(findings, "learning_rate"): float(findings.own[routes.FIELD]["learning_rate"])}  # type: ignore[arg-type]
    if not findings.trainer.has_own_optimizer and in_use[0] > 0:
        return dict.fromkeys(field, in_use[0])
    if found := _followed(field, in_use, probe):
        return found
    raise SetupError(
        f"{script} builds its optimizer with the rate {in_use[0]:g}, which no flag, config, constant or training "
        "argument was seen to set. Name the one that does with --rate, or put the rate in a constant at the top of "
        "the script, as in LEARNING_RATE = 1e-4."
    )


def _own_rate(findings: Findings, name: str, script: str) -> float:
    value = findings.own_value(name.removeprefix("TrainingArguments."))
    if isinstance(value, int | float) and value > 0:
        return float(value)
    known = [each for values in findings.own.values() for each in values]
    raise SetupError(f"--rate {name}: {script} has no number above 0 of that name.{nearest(name, known)}")


def _followed(candidates: Mapping[str, float], in_use: list[float], probe: Probe) -> dict[str, float]:
    """Give each candidate a factor of its own, and return those whose factor a rate of the optimizer takes."""
    factors = {name: 1 - (place + 1) / 53 for place, name in enumerate(candidates)}
    seen = probe({name: value * factors[name] for name, value in candidates.items()}) if candidates else None
    if seen is None:  # a script may insist on certain values
        return {name: value for name, value in candidates.items() if value in in_use and _RATE.search(name)}
    ratios = [float(new) / old for new in seen.trainer.in_use["learning_rate"] for old in in_use if old]
    return {name: value for name, value in candidates.items() if any(math.isclose(factors[name], r) for r in ratios)}


def others(findings: Findings, probe: Probe) -> tuple[dict[str, float | str], dict[str, str]]:
    """Return the other values in use, and the name that sets each, both by their fields' names."""
    in_use = {field: values[0] for field, values in findings.trainer.in_use.items() if field != "learning_rate"}
    numbers = _written_numbers(findings)
    candidates: dict[str, str] = {}
    for field in in_use.keys() & _USUAL_NAMES.keys():
        pattern = re.compile(rf"(.*\.)?({_USUAL_NAMES[field]})", re.IGNORECASE)
        alike = [
            name for name in numbers if pattern.fullmatch(name.replace("-", "_")) and numbers[name] == in_use[field]
        ]
        candidates |= {field: alike[0]} if alike else {}
    tried = {name: 2 * numbers[name] or 1 for name in candidates.values()}
    seen = probe(tried) if tried else None
    names = {field: _as_field(findings, field) for field in in_use}
    for field, name in candidates.items():
        if seen and seen.trainer.in_use.get(field) == [tried[name]]:
            names[field] = name
            in_use[field] = numbers[name]  # a flag may take only whole numbers
    return in_use, names
