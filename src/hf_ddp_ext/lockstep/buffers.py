"""A model's buffers, which are state that gradients do not keep equal."""

from collections.abc import Callable

import torch
from torch import nn

from hf_ddp_ext.bridge.trainer import version_of


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module, name) for module in model.modules() for name, _ in module.named_buffers(recurse=False)]
        saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()} if self._slots else set()
        # Saved buffers may be changed through .data, which leaves no trace. The rest are mostly constants.
        self._has_state = any(id(tensor) in saved for tensor in self.tensors())
        self._seen = self._versions()

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for module, name in self._slots if (tensor := getattr(module, name)) is not None]

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(tensor), version_of(tensor)) for tensor in self.tensors()]

    def may_have_changed(self) -> bool:
        return self._has_state or self._versions() != self._seen

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the present values back."""
        values = [tensor.clone() for tensor in self.tensors()]
        return lambda: self.assign(values)

    def assign(self, values: list[torch.Tensor]) -> None:
        with torch.no_grad():
            for tensor, value in zip(self.tensors(), values, strict=True):
                if tensor.shape == value.shape:  # a cache that grows with the input is its own rank's business
                    tensor.copy_(value)
        self._seen = self._versions()
