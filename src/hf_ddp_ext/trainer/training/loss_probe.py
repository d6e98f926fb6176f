"""Finding out whether a loss that the user wrote is a mean over rows or over tokens.

A batch with a label for each token is weighted by its tokens, unless its loss is seen to be a mean over its rows.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.data.batches import MicroBatch
from hf_ddp_ext.trainer.session import TrainerSession

_ROW_MEAN = "row mean"
_ROW_SUM = "row sum"
_OTHER = "other"


class LossProbe(TorchFunctionMode):
    """Follows, through one batch, how each scalar tensor came about. It changes no result."""

    def __init__(self, trainer: Trainer, batch: MicroBatch) -> None:
        super().__init__()
        self._session = TrainerSession.of(trainer)
        self._rows = batch.rows
        self._has_labels = bool(batch.labels)
        # Each scalar is kept, so that its id is not used again.
        self._origins: dict[int, tuple[torch.Tensor, set[str]]] = {}
        self._is_done = False

    @classmethod
    def if_needed(cls, trainer: Trainer, batch: MicroBatch, lacks_labels: bool = False) -> "LossProbe | None":
        unknown = TrainerSession.of(trainer).loss_is_by_row is None and batch.labels not in (0, batch.rows)
        # Compiled code would be compiled a second time under the probe.
        needed = (unknown or lacks_labels) and not models.has_stock_loss(trainer) and not trainer.args.torch_compile
        return cls(trainer, batch) if needed else None

    def conclude(self, loss: torch.Tensor) -> bool:
        """Return whether the loss is a mean over the rows. It may be so without any label, if it is semi-supervised."""
        self._is_done = True
        by_row = self._origin(loss) == {_ROW_MEAN} and (self._has_labels or bool(loss.isfinite()))
        self._origins.clear()
        if by_row or self._has_labels:
            self._session.loss_is_by_row = by_row
        return by_row

    def _origin(self, value: object) -> set[str]:
        return self._origins[id(value)][1] if id(value) in self._origins else set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if (
            not (torch.compiler.is_compiling() or self._is_done)
            and isinstance(result, torch.Tensor)
            and result.dim() == 0
        ):
            name = getattr(func, "__name__", "").strip("_")
            inputs = [each for each in args if isinstance(each, torch.Tensor) and each.dim()]
            origin = set().union(*map(self._origin, args))
            if inputs and inputs[0].numel() == self._rows and name in ("mean", "sum"):
                origin = {_ROW_MEAN if name == "mean" else _ROW_SUM}
            elif inputs:
                origin = {_OTHER}
            elif "div" in name and origin == {_ROW_SUM} and isinstance(args[-1], int) and args[-1] == self._rows:
                origin = {_ROW_MEAN}
            self._origins[id(result)] = (result, origin)
        return result
