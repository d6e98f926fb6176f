"""DistributedDataParallel: its reducer averages the gradients, and a plain all-reduce covers what it cannot."""

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import nn

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.log import name_ranks, ranks_by_value, say_once
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.reducer import Reducer
from hf_ddp_ext.trainer.strategies.all_reduce import OP, AllReduceHook, average_gradients
from hf_ddp_ext.trainer.strategies.base import Pass, Strategy
from hf_ddp_ext.trainer.strategies.buffers import Buffers

_WORDS_IN_A_ROW = 1024


class DDPStrategy(Strategy):
    """Each rank holds the whole model."""

    name = "DDP"
    _buffers: Buffers | None = None

    def before_wrapping(self, patcher: Patcher) -> None:
        if self.trainer.model_wrapped in (self.trainer.model, self.session.wrapper):
            internals.unwrap(self.trainer)
        self._wrapper_is_the_users = self.trainer.model_wrapped is not self.trainer.model
        patcher.callback(internals.take_back_wrapper, self.trainer)

    def after_wrapping(self, patcher: Patcher) -> None:
        trainer = self.trainer
        if not self._wrapper_is_the_users:
            self.session.wrapper = trainer.model_wrapped
        reducer = Reducer.of(trainer.model_wrapped)
        self._reducer = reducer
        ignored = set(reducer.wrapper.parameters_to_ignore) if reducer else set()
        shares_buffers = (
            reducer.wrapper.broadcast_buffers if reducer else trainer.args.ddp_broadcast_buffers is not False
        )
        self._buffers = Buffers(trainer.model, ignored) if shares_buffers else None
        local = {id(parameter) for name, parameter in trainer.model.named_parameters() if name in ignored}
        self._parameters = [parameter for parameter in self.parameters() if id(parameter) not in local]
        self._keep_outside_parameters_equal()
        # On Windows, gloo cannot reduce CUDA tensors, and the reducer does so even beside a hook.
        self._uses_reducer = not (sys.platform == "win32" and trainer.args.device.type == "cuda")
        self._passes_may_differ = models.overrides(trainer, "training_step", "compute_loss")
        self._is_first_step = True
        self._hook = AllReduceHook(self.group)
        self._reduced = {id(parameter) for parameter in reducer.parameters} if reducer else set()
        if reducer and self.group.backend == "gloo" and not reducer.has_hook:
            self._hook.set_up(reducer.wrapper.process_group)
            with suppress(RuntimeError):  # it has a built-in hook, or ours from an earlier call
                reducer.register(self._hook.as_function())
                reducer.intercept_hooks(self._hook.dispatch_to if self._uses_reducer else _ignore_hook, patcher)

    def _keep_outside_parameters_equal(self) -> None:
        """DDP knows only the model's parameters, but a loss may have some too, such as a temperature."""
        inside = {id(parameter) for parameter in self.trainer.model.parameters()}
        outside = [parameter for parameter in self._parameters if id(parameter) not in inside]
        shapes = self.group.all_gather_object("the optimizer's parameters", str([list(p.shape) for p in outside]))
        if len(set(shapes)) > 1:
            listed = "; ".join(f"{ranks}: {text}" for text, ranks in ranks_by_value(enumerate(shapes)).items())
            raise ValueError(
                f"The optimizer has parameters that are not in the model, and their shapes differ ({listed}), so they "
                "cannot be kept in step. Give all ranks the same ones, or update them with an optimizer of their own."
            )
        self.group.broadcast("the optimizer's parameters", outside, 0)

    def after_failure(self) -> None:
        if self.trainer.model is not None:
            internals.unwrap(self.trainer)

    @contextmanager
    def micro_batch(self, what: Pass) -> Iterator[None]:
        self._pass = what
        self.has_sent_gradients = False
        self._has_late_gradients = False
        with Patcher() as patcher:
            if reducer := self._reducer:
                self._give_up_static_graph_if_needed(reducer, what)
                reducer.silence_forward(patcher)
            yield
        if not what.is_last:
            return
        if not self.has_sent_gradients:
            self._average_after_backward()
        while self._passes_may_differ and self._settle(everything=self._has_late_gradients, goes_on=False):
            self._has_late_gradients = False
        if reducer:
            reducer.forget_usage()

    def _give_up_static_graph_if_needed(self, reducer: Reducer, what: Pass) -> None:
        """A static graph is learnt from the first pass, which must therefore go through the reducer on all ranks."""
        if self._is_first_step and reducer.wrapper.static_graph and not (what.is_last and what.may_overlap):
            reducer.wrapper.static_graph = False
            self._uses_reducer = False
        self._is_first_step = False

    def backward(self, run: Callable[[], None], roots: Sequence[torch.Tensor], is_trainers: bool) -> None:
        what = self._pass
        reducer = self._reducer
        requested = reducer is not None and bool(reducer.requests)
        # Trainer's pass is averaged even if the loss went around the wrapper, unless the user is inside no_sync().
        syncs = reducer is None or reducer.wrapper.require_backward_grad_sync
        averages = what.is_last and (requested or (is_trainers and syncs))
        if reducer:
            reducer.requests.clear()
        overlaps = averages and what.may_overlap and self._uses_reducer and not self.has_sent_gradients
        if reducer and overlaps and (requested if reducer.wrapper.static_graph else reducer.can_follow(roots)):
            self.has_sent_gradients = True
            reducer.prepare(roots)
            self._hook.surround(run)
            self._after_reducer(reducer, None)
            return
        super().backward(run, roots, is_trainers)
        if not averages:
            self._has_late_gradients = self.has_sent_gradients
        elif not self.has_sent_gradients:
            self._average_after_backward()
        else:
            self._has_late_gradients = False
            self._settle(everything=True, goes_on=self._passes_may_differ)

    def _average_after_backward(self) -> None:
        self.has_sent_gradients = True
        reducer = self._reducer
        if reducer is None or reducer.wrapper.static_graph or not self._uses_reducer:
            self._settle(everything=True, goes_on=False)
            return
        had_gradients = [parameter.grad is not None for parameter in self._parameters]
        self._hook.surround(reducer.reduce_finished_gradients)
        self._after_reducer(reducer, had_gradients)

    def _after_reducer(self, reducer: Reducer, had_gradients: list[bool] | None) -> None:
        reducer.rebuild_buckets()
        unknown = any(each.requires_grad and id(each) not in self._reduced for each in self._parameters)
        if unknown or reducer.sparse or not reducer.finds_unused:
            self._settle(everything=False, goes_on=False, had_gradients=had_gradients)

    def _settle(self, everything: bool, goes_on: bool, had_gradients: list[bool] | None = None) -> bool:
        """Collective: average what the reducer does not know, or `everything` if any rank asks for that.

        Averaging gradients that are equal already changes nothing, so ranks need not agree on which passes they ran.
        A parameter that no rank used ends with `grad=None`. Return whether any rank `goes_on` to another pass.
        """
        own = had_gradients or [parameter.grad is not None for parameter in self._parameters]
        everything, goes_on, *used = self.group.any(OP, [everything, goes_on, *own])
        wanted: list[nn.Parameter] = []
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if not is_used:
                parameter.grad = None
            elif everything or id(parameter) not in self._reduced:
                wanted.append(parameter)
        average_gradients(self.group, wanted, self._reducer.sparse if self._reducer else [])
        return goes_on

    def buffer_state(self) -> object:
        return self._buffers and self._buffers.state()

    def sync_buffers(self, states: Sequence[object], source: int) -> None:
        if self._buffers and (tensors := self._buffers.to_broadcast(self.group, states)):
            with self.group.waiting("the model's buffers"), torch.no_grad():
                compat.broadcast_coalesced(tensors, source)
            self._buffers.mark_equal()

    def compare_weights(self) -> None:
        group = self.group
        op = "the comparison of weights"
        wrapper = Reducer.wrapper_of(self.trainer.model_wrapped)
        ignored = wrapper.parameters_to_ignore if wrapper else ()
        own = {name: _checksum(each) for name, each in self.trainer.model.named_parameters() if name not in ignored}
        if len(set(group.all_gather_object(op, zlib.crc32(repr(own).encode())))) == 1:
            return
        everyone = group.all_gather_object(op, own)
        names = dict.fromkeys(name for checksums in everyone for name in checksums)
        name = next((name for name in names if len({checksums.get(name) for checksums in everyone}) > 1), None)
        if name is None or group.rank:
            return
        others = [rank for rank, each in zip(group.members, everyone, strict=True) if each.get(name) != own.get(name)]
        say_once(
            f"The ranks have ended training with different weights. The first parameter that differs is {name}, "
            f"between rank {group.members[0]} and {name_ranks(others)}. DDP keeps only the gradients equal, so code "
            "that changes weights or gradients, such as a callback, must make the same change on every rank."
        )


def _checksum(parameter: nn.Parameter) -> int:
    """Return a checksum of the bytes. They are summed by rows and by columns first, so that few leave the device."""
    tensor = parameter.data
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return 0  # a sharded or quantized subclass has no plain bytes
    data = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    parts = []
    if whole := len(data) - len(data) % (8 * _WORDS_IN_A_ROW):
        rows = data[:whole].view(torch.int64).view(-1, _WORDS_IN_A_ROW)
        parts = [rows.sum(axis).view(torch.uint8) for axis in (0, 1)]
    return zlib.crc32(torch.cat([*parts, data[whole:]]).cpu().numpy().data)


def _ignore_hook(state: object, hook: object) -> None:
    say_once("On Windows GPUs gradients are summed through the CPU, so the DDP communication hook has no effect.")
