"""The entries under `parameters`: which values each may take, and how a random one is drawn."""

import json
import math
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from hf_ddp_ext.errors import SweepFileError
from hf_ddp_ext.runner.script.flags import Value
from hf_ddp_ext.runner.sweep_file.document import Section

Stored = bool | int | float | str | None
"""A value as a study holds it. A list or a mapping is JSON text there."""

_BOUNDS = ("min", "max")
_CONTINUOUS = {
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("inv_log_uniform", "inv_log_uniform_values"), _BOUNDS),
    **dict.fromkeys(("normal", "log_normal"), ("mu", "sigma")),
    "beta": ("a", "b"),
}
_KEYS_OF = {
    "constant": ("value",),
    "categorical": ("values", "probabilities"),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _BOUNDS,
    **_CONTINUOUS,
    **{f"q_{name}": (*keys, "q") for name, keys in _CONTINUOUS.items()},
}
_KEYS = dict.fromkeys(("values", *(key for keys in _KEYS_OF.values() for key in keys), "distribution", "parameters"))
_SIGMAS = 5
"""Optuna needs bounds, so a normal distribution is cut off this far from its mean."""


@dataclass
class Choices:
    """A list of values. One with a single value is a constant, which the study does not record."""

    values: dict[str, Value]
    """Each value by its JSON, in which 1, 1.0 and true differ."""
    weights: list[float] | None = None

    @property
    def size(self) -> int:
        return len(self.values)

    @cached_property
    def stored(self) -> list[Stored]:
        return [text if isinstance(value, list | dict) else value for text, value in self.values.items()]

    def at(self, index: int) -> Stored:
        return self.stored[index]

    def holds(self, stored: Stored) -> bool:
        return stored in self.stored

    def draw(self, generator: random.Random) -> Stored:
        return generator.choices(self.stored, self.weights)[0]

    def restore(self, stored: Stored) -> Value:
        value = self.values.get(stored) if isinstance(stored, str) else None
        return value if isinstance(value, list | dict) else stored


@dataclass
class Range:
    """Numbers from `low` to `high`. With a `step` they are its multiples, and whole numbers if it is an int."""

    low: float
    high: float
    step: float | None
    is_log: bool
    is_even: bool
    """All values are equally likely, so that a grid can walk them if there is a step."""
    sample: Callable[[random.Random], float]

    @property
    def size(self) -> int | None:
        return round((self.high - self.low) / self.step) + 1 if self.step and self.is_even else None

    def at(self, index: int) -> float:
        return self.restore(self.low + index * (self.step or 0))

    def holds(self, stored: Stored) -> bool:
        return isinstance(stored, int | float) and self.low <= self.restore(stored) <= self.high

    def draw(self, generator: random.Random) -> float:
        return min(max(self.restore(self.sample(generator)), self.low), self.high)

    def restore(self, stored: float) -> float:
        """Return the nearest multiple of the step, as 0.3 and not as 0.30000000000000004."""
        return _multiple(round(_decimal(stored) / _decimal(self.step)), self.step) if self.step else stored


Parameter = Choices | Range


def constant(value: Value) -> Choices:
    return Choices({json.dumps(value, ensure_ascii=False): value})


def read(parameters: Value, place: str = "parameters", prefix: str = "") -> Iterator[tuple[str, Parameter]]:
    """Yield each flag's name, without its dashes, and its values. Nested names are joined by dots."""
    for name, entry in Section(parameters, place).values.items():
        if not re.fullmatch(r"\w[\w./-]*", name):
            raise SweepFileError(f"{name!r} in {place} is no name. Write a flag's name without its dashes.")
        section = Section(entry, f"{place}.{name}", _KEYS)
        if "parameters" in section:
            if len(section.values) > 1:
                raise SweepFileError(f"{section.place} has both nested parameters and values of its own. Keep one.")
            yield from read(section.values["parameters"], section.path("parameters"), f"{prefix}{name}.")
        else:
            yield prefix + name, _parameter(section)


def _parameter(section: Section) -> Parameter:
    kind = section.choice("distribution", _KEYS_OF) if "distribution" in section else _implied(section)
    for key in section.values:
        if key not in (*_KEYS_OF[kind], "distribution"):
            raise SweepFileError(
                f"{section.path(key)} does not go with the distribution {kind}, which takes "
                f"{', '.join(_KEYS_OF[kind])}. Remove it, or name another distribution."
            )
    if kind == "constant":
        if "value" not in section.values:
            raise section.wrong("value", "given")
        return _choices(section, [section.values["value"]])
    if kind.startswith("categorical"):
        return _choices(section, section.entries("values"))
    if kind == "int_uniform":
        low, high = _ordered(section, section.whole("min"), section.whole("max"))
        return Range(low, high, 1, False, True, lambda generator: generator.randint(int(low), int(high)))
    found = _continuous(section, kind.removeprefix("q_"))
    if not math.isfinite(found.high - found.low):
        raise SweepFileError(f"The range of {section.place} is too wide to draw from.")
    return _quantized(section, found) if kind.startswith("q_") else found


def _implied(section: Section) -> str:
    if "value" in section.values or "values" in section.values:
        return "constant" if "value" in section.values else "categorical"
    if not ("min" in section or "max" in section):
        raise SweepFileError(f"{section.place} needs a value, values, min and max, or a distribution.")
    return "int_uniform" if all(isinstance(section.number(key), int) for key in _BOUNDS) else "uniform"


def _choices(section: Section, values: list[Value]) -> Choices:
    weights: list[float] = [1] * len(values)
    if "probabilities" in section:
        listed = Section({str(n): each for n, each in enumerate(section.entries("probabilities"))}, "probabilities")
        weights = [listed.number(key) for key in listed.values]
        if len(weights) != len(values) or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=0.02):
            raise section.wrong("probabilities", f"{len(values)} numbers that add up to 1")
    by_text: dict[str, Value] = {}
    summed: dict[str, float] = {}
    for value, weight in zip(values, weights, strict=True):
        if isinstance(value, list) and any(isinstance(part, str) and part.startswith("-") for part in value):
            raise SweepFileError(f"The list {value!r:.80} in {section.place} has an entry that would be a flag.")
        if isinstance(value, float) and not math.isfinite(value):
            raise SweepFileError(f"{section.place} has the value {value}. Put it in quotes if the flag takes it.")
        if "\\u0000" in (text := json.dumps(value, ensure_ascii=False)):
            raise SweepFileError(f"A value of {section.place} has a null character, which no flag can hold.")
        by_text[text] = value
        summed[text] = summed.get(text, 0) + weight
    return Choices(by_text, list(summed.values()))


def _ordered(section: Section, low: float, high: float) -> tuple[float, float]:
    if low > high:
        raise SweepFileError(f"{section.path('min')} is {low:g}, which is above max, {high:g}. Swap them.")
    return low, high


def _continuous(section: Section, kind: str) -> Range:
    if kind == "beta":
        a = section.number("a", 1, above=0)
        b = section.number("b", 1, above=0)
        return Range(0.0, 1.0, None, False, False, lambda generator: generator.betavariate(a, b))
    if kind.endswith("normal"):
        mu = section.number("mu", 0)
        sigma = section.number("sigma", 1, above=0)
        low = mu - _SIGMAS * sigma
        high = mu + _SIGMAS * sigma
        if kind == "normal":
            return Range(low, high, None, False, False, lambda generator: generator.normalvariate(mu, sigma))
        return Range(*_powers(section, low, high), None, True, False, lambda each: each.lognormvariate(mu, sigma))
    above = 0 if kind.endswith("_values") else -math.inf
    low, high = _ordered(section, section.number("min", above=above), section.number("max", above=above))
    if kind == "uniform":
        return Range(low, high, None, False, True, lambda generator: generator.uniform(low, high))
    if not kind.endswith("_values"):
        if 0 < low < 0.1 and high <= 1:
            raise SweepFileError(
                f"With the distribution {kind}, min and max of {section.place} are natural logarithms, so all its "
                f"values would be near 1. Use {kind}_values for values from {low:g} to {high:g}."
            )
        low, high = _powers(section, low, high) if kind == "log_uniform" else _powers(section, -high, -low)
    return Range(low, high, None, True, False, lambda each: math.exp(each.uniform(math.log(low), math.log(high))))


def _powers(section: Section, low: float, high: float) -> tuple[float, float]:
    if max(-low, high) > 100:
        raise SweepFileError(
            f"The numbers in {section.place} are natural logarithms, and reach e to the power of {max(-low, high):g}. "
            "Use log_uniform_values to give the values themselves."
        )
    return math.exp(low), math.exp(high)


def _quantized(section: Section, found: Range) -> Range:
    step = section.number("q", 1, above=0)
    found.step = step = int(step) if step == int(step) else step
    # Rounding keeps exp(log(8)) from counting as less than 8.
    first, last = (Decimal(f"{bound:.12g}") / _decimal(step) for bound in (found.low, found.high))
    if math.ceil(first) > math.floor(last):
        raise section.wrong("q", f"small enough to have a multiple from {found.low:g} to {found.high:g}")
    if last - first > 10**15:
        raise section.wrong("q", "large enough to leave at most 1e15 values")
    found.low = _multiple(math.ceil(first), step)
    found.high = _multiple(math.floor(last), step)
    return found


def _decimal(number: float) -> Decimal:
    return Decimal(str(number))


def _multiple(count: int, step: float) -> float:
    return count * step if isinstance(step, int) else float(count * _decimal(step))
