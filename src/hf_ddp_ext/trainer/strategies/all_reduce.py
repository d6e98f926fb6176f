"""Averaging gradients: the communication hook for gloo, and the plain all-reduce after backward."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.trainer.compat.reducer import CommHook

OP = "the gradient all-reduce"
_BUCKET_BYTES = 25 << 20


class AllReduceHook:
    """Sends a bucket to the user's own hook, or to torch's all-reduce."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._process_group: dist.ProcessGroup | None = None
        self._users: tuple[object, CommHook] | None = None
        self._error: BaseException | None = None

    def set_up(self, process_group: dist.ProcessGroup) -> None:
        self._process_group = None if process_group is self._group.torch_group else process_group

    def dispatch_to(self, state: object, hook: CommHook) -> None:
        if self._users:
            raise RuntimeError("register_comm_hook can only be called once.")
        self._users = (state, hook)

    def as_function(self) -> CommHook:
        return self._average

    def surround(self, backward: Callable[[], None]) -> None:
        """Run a backward pass. An error from this hook keeps its class, which the autograd engine may not."""
        try:
            backward()
        except Exception as error:
            own, self._error = self._error, None
            if own is None or own is error:
                raise
            raise own from None

    def _average(self, state: object, bucket: dist.GradBucket) -> "torch.futures.Future[torch.Tensor]":
        if self._users:
            return self._users[1](self._users[0], bucket)
        group = self._group
        tensor = bucket.buffer()
        if self._process_group or compat.CAN_CUT_GLOO:
            return allreduce_hook(self._process_group, bucket)  # type: ignore[arg-type]
        try:
            with group.waiting(OP):  # on Windows nothing can wake the reducer from its wait, so we wait here
                group.all_reduce(tensor.div_(group.size))
        except BaseException as error:
            self._error = error
            raise
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(tensor)
        return done


def average_gradients(group: Group, parameters: Sequence[nn.Parameter], sparse: Sequence[nn.Parameter]) -> None:
    """Collective: replace each `.grad` by its mean over the ranks, where None counts as zero."""
    buckets: dict[tuple[torch.dtype, torch.device], list[list[nn.Parameter]]] = {}
    filled: dict[tuple[torch.dtype, torch.device], int] = {}
    for parameter in parameters:
        kind = (parameter.dtype, parameter.device)
        if filled.get(kind, _BUCKET_BYTES) >= _BUCKET_BYTES:
            buckets.setdefault(kind, []).append([])
            filled[kind] = 0
        buckets[kind][-1].append(parameter)
        filled[kind] += parameter.nbytes
    for bucket in (bucket for same_kind in buckets.values() for bucket in same_kind):
        with group.waiting(OP), torch.no_grad():
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in bucket]
            flat = torch.cat([gradient.flatten() for gradient in gradients]).div_(group.size)
            group.all_reduce(flat)
            means = flat.split([parameter.numel() for parameter in bucket])
            for parameter, gradient, mean in zip(bucket, gradients, means, strict=True):
                gradient.copy_(mean.view_as(gradient))
                parameter.grad = gradient.to_sparse(1) if any(parameter is each for each in sparse) else gradient
