"""Summing gradients over the ranks.

DDP's own reducer needs every rank to run the same backward passes, and its waits cannot be interrupted. This one
lets a rank take part with no batch, or with more passes than the others, and still overlaps with the last backward.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hf_ddp_ext.sync.group import Group
from hf_ddp_ext.sync.shared_memory import SharedArena

SHARE_FROM_BYTES = 4 << 20
_OP = "the gradient all-reduce"


@dataclass
class _Bucket:
    indices: list[int] = field(default_factory=list)
    size: int = 0
    flat: torch.Tensor | None = None
    views: dict[int, torch.Tensor] = field(default_factory=dict)
    unready: int = 0


class Gradients:
    """Gradients are moved into flat buckets as they arrive, so that they are held once and copied once."""

    def __init__(self, model: nn.Module, group: Group, bucket_mb: float | None) -> None:
        self._group = group
        self._capacity = (25 if bucket_mb is None else bucket_mb) * 2**20
        self._everything = list(model.parameters())
        self._sparse = {id(module.weight) for module in model.modules() if getattr(module, "sparse", False) is True}
        self._trainable: list[bool] = []
        self._handles: list[Any] = []
        self._sums: list[tuple[Any, torch.Tensor]] = []
        self.launched = 0
        """All-reduces started so far, to tell them from other code's."""

    def begin_step(self) -> None:
        trainable = [parameter.requires_grad for parameter in self._everything]
        if trainable != self._trainable:  # a callback may unfreeze layers as training goes on
            self._trainable = trainable
            self._lay_out()
        self._used = [False] * len(self._parameters)

    def _lay_out(self) -> None:
        self.close()
        # Backward reaches parameters roughly in reverse.
        self._parameters = [parameter for parameter in reversed(self._everything) if parameter.requires_grad]
        self._buckets: list[_Bucket] = []
        self._bucket_of: list[int] = []
        filling: dict[tuple[Any, Any], int] = {}
        for index, parameter in enumerate(self._parameters):
            kind = (parameter.dtype, parameter.device)
            if kind not in filling or self._buckets[filling[kind]].size * parameter.element_size() >= self._capacity:
                filling[kind] = len(self._buckets)
                self._buckets.append(_Bucket())
            self._bucket_of.append(filling[kind])
            self._buckets[filling[kind]].indices.append(index)
            self._buckets[filling[kind]].size += parameter.numel()
            self._handles.append(parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, index)))
        # The last bucket also carries flags: which parameters were used, which were late, and one for the caller.
        self._flags = 2 * len(self._parameters) + 1
        if self._buckets:
            self._buckets[-1].size += self._flags
        self._arrivals = [0] * len(self._parameters)
        self._expected: list[int] | None = None
        self._share_memory()

    def begin_pass(self, overlap: bool) -> None:
        """With `overlap`, a bucket is sent as soon as its gradients have come as often as in the pass before."""
        self._expected = self._arrivals if overlap and not self._arena and any(self._arrivals) else None
        self._arrivals = [0] * len(self._parameters)
        if expected := self._expected:
            for bucket in self._buckets:
                bucket.unready = sum(expected[index] > 0 for index in bucket.indices)

    def _arrived(self, index: int, parameter: torch.Tensor) -> None:
        self._arrivals[index] += 1
        if self._bucket_of[index] < len(self._sums):
            return  # later than expected: it stays in .grad, and `finish` adds it
        self._move_in(index)
        if self._expected and self._arrivals[index] == self._expected[index]:
            self._buckets[self._bucket_of[index]].unready -= 1
            while len(self._sums) < len(self._buckets) - 1 and not self._buckets[len(self._sums)].unready:
                self._launch()

    def _view(self, index: int) -> torch.Tensor:
        bucket = self._buckets[self._bucket_of[index]]
        if bucket.flat is None:
            self._place(bucket, self._parameters[index].new_empty(bucket.size))
        return bucket.views[index]

    def _place(self, bucket: _Bucket, flat: torch.Tensor) -> None:
        bucket.flat, offset = flat, flat.storage_offset()
        for index in bucket.indices:
            parameter = self._parameters[index]
            strides = torch.empty_like(parameter, device="meta").stride()
            bucket.views[index] = flat.as_strided(parameter.shape, strides, offset)
            offset += parameter.numel()

    def _share_memory(self) -> None:
        dtypes = [self._parameters[bucket.indices[0]].dtype for bucket in self._buckets]
        size = sum(map(SharedArena.room_for, (bucket.size for bucket in self._buckets), dtypes))
        worthwhile = size >= SHARE_FROM_BYTES and all(parameter.is_cpu for parameter in self._parameters)
        self._arena = SharedArena.create(self._group, size) if worthwhile else None
        if self._arena:
            for bucket, dtype in zip(self._buckets, dtypes, strict=True):
                self._place(bucket, self._arena.take(bucket.size, dtype))

    def _move_in(self, index: int) -> None:
        parameter, view = self._parameters[index], self._view(index)
        if (grad := parameter.grad) is not None and grad is not view:
            with torch.no_grad():
                view.copy_(grad.to_dense() if grad.is_sparse else grad)
            parameter.grad = view

    def _launch(self, late: list[bool] | None = None, flag: bool = False) -> None:
        bucket = self._buckets[len(self._sums)]
        for index in bucket.indices:
            parameter = self._parameters[index]
            self._used[index] = parameter.grad is not None
            if self._used[index]:
                self._move_in(index)
                parameter.grad = None  # so that nothing is added to the bucket while it travels
            else:
                self._view(index).zero_()
        assert bucket.flat is not None
        if late is not None:
            bucket.flat[-self._flags :] = torch.tensor([*self._used, *late, flag])
        self._sums.append((None, bucket.flat) if self._arena else self._group.start_sum(bucket.flat))
        self.launched += not self._arena

    def finish(self, flag: bool) -> bool:
        """Collective: leave the sum over all ranks in each .grad. Returns whether any rank passed `flag`."""
        if not self._buckets:
            return flag
        count, sent = len(self._parameters), len(self._sums)
        late = [
            self._bucket_of[i] < sent and parameter.grad is not None for i, parameter in enumerate(self._parameters)
        ]
        with self._group.waiting(_OP), torch.no_grad():
            while len(self._sums) < len(self._buckets):
                self._launch(late if len(self._sums) == len(self._buckets) - 1 else None, flag)
            if self._arena:
                self._arena.sum(_OP)
            for bucket, pending in zip(self._buckets, self._sums, strict=True):
                flat = self._collect(bucket.flat, *pending)
            flags = flat[-self._flags :].ne(0).tolist()
            for index, parameter in enumerate(self._parameters):
                view = self._view(index)
                if flags[count + index]:
                    extra = torch.zeros_like(view) if parameter.grad is None else parameter.grad.to_dense()
                    extra = extra.contiguous()
                    view += self._collect(extra, *self._group.start_sum(extra))
                if flags[index] or flags[count + index]:
                    parameter.grad = view.to_sparse(1) if id(parameter) in self._sparse else view
        self._sums, self._expected = [], None
        for bucket in self._buckets:
            # An accelerator's allocator reuses the memory for activations. On the CPU, fresh pages would cost more.
            if bucket.flat is not None and bucket.flat.device.type != "cpu":
                bucket.flat, bucket.views = None, {}
        return bool(flags[-1])

    def _collect(self, target: torch.Tensor | None, work: Any, carrier: torch.Tensor) -> torch.Tensor:
        assert target is not None
        if work is not None:
            self._group.finish(work)
        return target if carrier is target else target.copy_(carrier)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles = []
