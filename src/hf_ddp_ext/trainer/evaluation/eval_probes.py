"""Watching one evaluation batch, to learn how a subclass of Trainer computes its own metrics."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from hf_ddp_ext.distributed.group import Group

_CONVERSIONS = ("item", "float", "double", "tolist", "detach", "clone", "cpu", "to")
_MEANS = ("mean", "nanmean")


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 0
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


class DivisorProbe(TorchFunctionMode):
    """Notes, through one batch, what each mean was taken over. It changes no result."""

    def __init__(self, group: Group, rows: int) -> None:
        super().__init__()
        self._rank = group.rank
        self._ranks = group.size
        self._rows = rows
        # Each result is kept, so that its id is not used again.
        self._divisors: dict[int, tuple[Any, Any]] = {}

    def divisor_of(self, value: object) -> float | None:
        return float(self._divisors[id(value)][1]) if id(value) in self._divisors else None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and args and torch.is_tensor(args[0]) and is_number(result):
            divisor = self._divisor(getattr(func, "__name__", "").strip("_"), args)
            if divisor is not None:
                self._divisors[id(result)] = (result, divisor)
        return result

    def _divisor(self, name: str, args: Sequence[Any]) -> object:
        if name in ("div", "truediv") and len(args) == 2 and is_number(args[1]):
            return args[1]
        if name in _CONVERSIONS and id(args[0]) in self._divisors:
            return self._divisors[id(args[0])][1]
        if name not in _MEANS:
            return None
        if args[0].numel() == self._ranks:  # the ranks' own means over rows may have been gathered
            with suppress(RuntimeError):  # no number can be read under torch.vmap
                own_means = [float(mean) for mean, divisor in self._divisors.values() if divisor == self._rows]
                if float(args[0].flatten()[self._rank]) in own_means:
                    return self._rows
        return args[0].numel()


class GatherProbe(TorchFunctionMode):
    """Notes, through one batch, what becomes of the rows that `gather_for_metrics` returns. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        # Each result is kept, so that its id is not used again.
        self._gathered: dict[int, object] = {}
        self._not_averaged = 0
        self._has_other_use = False

    @property
    def keeps_rows(self) -> bool:
        """Some rows were used for more than a mean, so they may have gone anywhere, such as into a file."""
        return self._has_other_use or self._not_averaged > 0

    def gather(self, original: Callable[..., object], input_data: object, *args: object, **kwargs: object) -> object:
        result = original(input_data, *args, **kwargs)
        if not is_number(input_data):
            self._gathered[id(result)] = result
            self._not_averaged += 1
        return result

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not any(id(each) in self._gathered for each in args):
            return result
        name = getattr(func, "__name__", "")
        if name in _MEANS and is_number(result):
            self._not_averaged -= 1
        elif name in _CONVERSIONS and torch.is_tensor(result):
            self._gathered[id(result)] = result
        else:
            self._has_other_use = True
        return result
