"""A model's buffers, which are state that gradients do not keep equal."""

import zlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.trainer.compat.state import version_of

_MOST_COUNTERS = 1 << 16


class Buffers:
    """Tells when a model's buffers may have changed, and can put them back."""

    def __init__(self, model: nn.Module, ignored: Collection[str] = ()) -> None:
        paths = [path.rpartition(".") for path, _ in model.named_buffers() if path not in ignored]
        self._slots = [(model.get_submodule(parent), name) for parent, _, name in paths]
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()} if paths else set()
        # Saved buffers may be changed through .data, which leaves no trace. The rest are mostly constants.
        self._has_state = any(id(tensor) in saved for tensor in self._tensors())
        self.mark_equal()

    def _tensors(self) -> list[torch.Tensor]:
        found = (getattr(module, name, None) for module, name in self._slots)
        return [torch.empty(0) if tensor is None else tensor for tensor in found]

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(tensor), version_of(tensor)) for tensor in self._tensors() if tensor.numel()]

    def _shapes(self) -> list[str]:
        return [f"{tensor.dtype}{list(tensor.shape)}" for tensor in self._tensors()]

    def mark_equal(self) -> None:
        self._seen = self._versions()

    def state(self) -> int | None:
        """Return a checksum of the shapes if any buffer may have changed, and else None."""
        changed = self._has_state or self._versions() != self._seen
        return zlib.crc32(str(self._shapes()).encode()) if changed else None

    def to_broadcast(self, group: Group, states: Sequence[object]) -> list[torch.Tensor]:
        """Collective, given each rank's `state`. A cache that grows with the input is left to its own rank."""
        if len(set(states)) == 1:
            return [] if states[0] is None else [tensor for tensor in self._tensors() if tensor.numel()]
        by_buffer = zip(*group.all_gather_object("the model's buffers", self._shapes()), strict=True)
        pairs = zip(self._tensors(), by_buffer, strict=True)
        return [tensor for tensor, shapes in pairs if tensor.numel() and len(set(shapes)) == 1]

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts the present values back. Large integer buffers are quantized weights."""
        values = [
            each.clone() if each.is_floating_point() or each.numel() <= _MOST_COUNTERS else None
            for each in self._tensors()
        ]

        def restore() -> None:
            with torch.no_grad():
                for tensor, value in zip(self._tensors(), values, strict=True):
                    if value is not None and tensor.shape == value.shape:
                        tensor.copy_(value)

        return restore
