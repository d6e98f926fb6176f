"""Metrics that a subclass of Trainer adds up by itself, batch by batch, as TRL's trainers do.

Such a tally gives every round the same weight, so the short batch and the copies at the end of an evaluation would
distort it. `Tallies` can take those rounds out again, so that the tally ends as it would in stock. Where the
subclass then logs the plain mean of a list of batch means, `corrections` gives the exact mean.
"""

import copy
import inspect
import math
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.evaluation.eval_probes import DivisorProbe, GatherProbe, is_number

_MAX_DEPTH = 4
_MAX_ENTRIES = 10_000  # a larger dict or array is data, and no tally


class RoundSize(NamedTuple):
    """The size of the batch that one rank ran in one round."""

    rows: int
    labels: int
    is_copy: bool


@dataclass
class BatchMean:
    """A list with one number for each round: its name, its plain mean, and the mean that is right, if known."""

    name: str
    plain: float
    weighted: float | None


class Tallies:
    """The numbers and containers that a trainer holds, followed through one evaluation."""

    def __init__(self, trainer: Trainer, group: Group) -> None:
        self._trainer = trainer
        self._group = group
        self._sizes: list[RoundSize] = []
        self._probe: DivisorProbe | None = None
        self._probed_round = 0
        self._gathers = GatherProbe()
        self._saved: list[tuple[Any, Any]] = []
        self._readings: dict[tuple[object, ...], object] = {}
        self._lists: dict[tuple[object, ...], tuple[list[float], float | None]] = {}

    @contextmanager
    def watching(self, size: RoundSize, is_uneven: bool) -> Iterator[None]:
        """Surround each round. The first uneven one runs under the probes."""
        self._sizes.append(size)
        with Patcher() as patcher:
            if is_uneven and self._probe is None:
                self._probe = DivisorProbe(self._group, size.rows)
                self._probed_round = len(self._sizes) - 1
                patcher.apply(self._trainer.accelerator, "gather_for_metrics", self._gathers.gather)
                may_probe = not self._trainer.args.torch_compile  # compiled code would be compiled a second time
                if may_probe and models.overrides(self._trainer, "log"):
                    patcher.enter_context(self._probe)
                if may_probe and self._saved:
                    patcher.enter_context(self._gathers)
            yield

    def need_padded_round(self) -> bool:
        """Collective: tell whether the tallies must be set back and given stock's padded round, to equal stock's.

        That is never done to code that keeps the rows from `gather_for_metrics`, which would get them twice.
        """
        changed, keeps_rows = self._group.any("the trainer's tallies", [self._have_changed(), self._gathers.keeps_rows])
        return changed and not keeps_rows

    def save(self) -> None:
        """Remember the tallies as they are before the first uneven round. Later calls do nothing."""
        if self._saved:
            return
        self._readings = self._read()
        for _, part in _parts(vars(self._trainer)):
            if isinstance(part, dict | list | deque | set | np.ndarray):
                self._saved.append((part, dict(part) if isinstance(part, dict) else copy.copy(part)))
            elif isinstance(part, torch.Tensor):
                self._saved.append((part, part.detach().clone()))

    def _have_changed(self) -> bool:
        return self._read() != self._readings

    def holds_rows(self) -> bool:
        """Tell whether a list has grown by other than one number in each round, as a list of all rows does."""
        lists = {path: part for path, part in _parts(vars(self._trainer)) if isinstance(part, list | deque | set)}
        return any(
            _reading(part) != self._readings.get(path) for path, part in lists.items() if path not in self._lists
        )

    def restore(self) -> None:
        """Put the tallies back in place, as `save` found them."""
        if not self._have_changed():
            return
        for part, saved in self._saved:
            _put_back(part, saved)

    def _read(self) -> dict[tuple[object, ...], object]:
        readings = {path: _reading(part) for path, part in _parts(vars(self._trainer))}
        return {path: reading for path, reading in readings.items() if reading is not None}

    def note_lists(self) -> None:
        """Keep each list that has one number for each round. Call it after the last round, and before `restore`."""
        for path, entries in self._lists_of_numbers().items():
            if len(entries) == len(self._sizes):
                divisor = self._probe.divisor_of(entries[self._probed_round]) if self._probe else None
                self._lists[path] = ([float(entry) for entry in entries], divisor)

    def _lists_of_numbers(self) -> dict[tuple[object, ...], list[Any]]:
        lists = {path: part for path, part in _parts(vars(self._trainer)) if isinstance(part, list | deque)}
        return {path: list(part) for path, part in lists.items() if part and all(map(is_number, part))}

    def means(self, are_stocks: bool) -> list[BatchMean]:
        """Collective: weight the lists of all ranks by the rows or labels that their entries are means over.

        A list of which that is not known keeps its plain mean if the tallies `are_stocks`, and else goes by rows.
        """
        # Paths may hold keys that cannot be pickled.
        own = {repr(path): each for path, each in self._lists.items()}
        answers = self._group.all_gather_object("the trainer's own metrics", (own, self._sizes, self._probed_round))
        lists, sizes, probed_rounds = zip(*answers, strict=True)
        probed = [each[number] for each, number in zip(sizes, probed_rounds, strict=True) if each]
        means = []
        for path, entries in self._lists_of_numbers().items():
            weighted = None
            if all(repr(path) in each for each in lists):
                values, divisors = zip(*(each[repr(path)] for each in lists), strict=True)
                unit = _unit(divisors, probed) or (None if are_stocks else "rows")
                weighted = _weighted_mean(values, sizes, unit) if unit else None
            means.append(BatchMean(str(path[-1]), sum(map(float, entries)) / len(entries), weighted))
        return means


def corrections(logs: dict[str, Any], means: Sequence[BatchMean]) -> dict[str, float]:
    """Return the weighted mean for each of these values that is the plain mean of a list."""
    corrected = {}
    for key, value in logs.items():
        if not isinstance(value, float | np.floating):
            continue
        equal = [mean for mean in means if math.isclose(value, mean.plain, rel_tol=1e-6)]
        named = [mean for mean in equal if key.endswith(mean.name)]
        candidates = {mean.weighted for mean in named or equal}
        if len(candidates) == 1 and (weighted := candidates.pop()) is not None:
            corrected[key] = weighted
    return corrected


def _unit(divisors: Sequence[float | None], sizes: Sequence[RoundSize]) -> str | None:
    """Return "rows" or "labels", if every rank divided by its own count of them or by a gathered count."""
    units = []
    for unit in ("rows", "labels"):
        counts = [getattr(size, unit) for size in sizes]
        gathered = set(accumulate(counts))  # gather_for_metrics keeps the lowest ranks
        if all(divisor == own or divisor in gathered for divisor, own in zip(divisors, counts, strict=True)):
            units.append(unit)
    is_ambiguous = len(units) > 1 and any(size.rows != size.labels for size in sizes)
    return units[0] if units and not is_ambiguous else None


def _weighted_mean(values: Sequence[list[float]], sizes: Sequence[list[RoundSize]], unit: str) -> float | None:
    total = 0.0
    count = 0
    for own_values, own_sizes in zip(values, sizes, strict=True):
        for value, size in zip(own_values, own_sizes, strict=True):
            if not size.is_copy and (weight := getattr(size, unit)):
                total += value * weight
                count += weight
    return total / count if count else None


@torch.inference_mode()
def _put_back(part: Any, saved: Any) -> None:
    if isinstance(part, torch.Tensor | np.ndarray):
        if part.shape == saved.shape and _reading(part) != _reading(saved):
            part[...] = saved
    elif isinstance(part, dict):
        for key in part.keys() - saved.keys():
            del part[key]
        for key, value in saved.items():
            if key not in part or part[key] is not value:
                part[key] = value
    elif _reading(part) != _reading(saved):
        part.clear()
        (part.update if isinstance(part, set) else part.extend)(saved)


def _parts(value: object, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], object]]:
    """Yield all that can be reached through dicts and the user's own objects, each with the keys that lead to it."""
    if _is_users_object(value):
        value = vars(value)
    if _is_data(value):
        return
    yield path, value
    if isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, part in list(value.items()):
            if key not in ("train_dataset", "eval_dataset", "data_collator"):
                yield from _parts(part, (*path, key))


def _is_users_object(value: object) -> bool:
    """Tell an object such as a meter from a model, a data set or a library's object, which are left alone."""
    kind = type(value)
    if kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "hf_ddp_ext"):
        return False
    if isinstance(value, torch.nn.Module) or hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"):
        return False
    with suppress(TypeError, OSError):  # a class from a notebook has no file
        if "-packages" in inspect.getfile(kind):
            return False
    return hasattr(value, "__dict__")


def _is_data(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
        return not is_plain or value.numel() > _MAX_ENTRIES
    if isinstance(value, np.ndarray):
        return value.size > _MAX_ENTRIES
    return isinstance(value, dict) and len(value) > _MAX_ENTRIES


def _reading(part: object) -> object:
    """Return what changes when a tally grows, or None for anything else. It is text for numbers, which may be NaN."""
    if isinstance(part, list | deque | set):
        return len(part), repr([each for each in islice(part, _MAX_ENTRIES) if isinstance(each, int | float)])
    if isinstance(part, torch.Tensor | np.ndarray):
        return repr(part.tolist())
    return repr(part) if is_number(part) else None
