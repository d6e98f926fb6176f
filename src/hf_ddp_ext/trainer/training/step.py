"""One optimizer step's batches, weighted so that the gradient is that of one process on the global batch.

Each batch is given its own count as `num_items_in_batch`. Its loss is then its own mean, whether the model uses that
argument or ignores it, and is scaled by the batch's share of the global batch.
"""

import copy
import functools
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from accelerate.utils import send_to_device
from torch import nn

from hf_ddp_ext.log import say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer import models
from hf_ddp_ext.trainer.compat import contract, graph
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.data.batch_iterator import BatchIterator, StepPlan
from hf_ddp_ext.trainer.data.batches import MicroBatch
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.session import TrainerSession
from hf_ddp_ext.trainer.strategies import Strategy
from hf_ddp_ext.trainer.strategies.base import Pass
from hf_ddp_ext.trainer.strategies.buffers import Buffers
from hf_ddp_ext.trainer.training import by_length
from hf_ddp_ext.trainer.training.loss_probe import LossProbe
from hf_ddp_ext.trainer.training.out_of_memory import Splitter

StepFunction = Callable[[nn.Module, object, torch.Tensor | None], torch.Tensor]


class Step:
    """Runs the batches of each step through `training_step`."""

    def __init__(self, strategy: Strategy, job: Job, batches: BatchIterator, merged_from: int | None) -> None:
        self.strategy = strategy
        self.job = job
        self.trainer = strategy.trainer
        self.session = TrainerSession.of(self.trainer)
        self._batches = batches
        self._splitter = Splitter(strategy, job, batches.meter, "train", merged_from)
        self._may_repeat = bool(self.trainer.args.auto_find_batch_size or merged_from) and not strategy.is_sharded
        self._restore_buffers: Callable[[], None] = lambda: None
        self.is_empty_slot = False
        self.cuts_by_length = False
        self.slots_left = 0
        self.empty: dict[str, torch.Tensor] = {}

    @functools.cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self.trainer.model)

    def begin(self, plan: StepPlan, slots: int) -> list[object]:
        """Return `slots` inputs for Trainer's loop, which steps the optimizer only after that many.

        A slot for which this rank has no batch looks empty to Trainer's token and FLOP counters. Those come first.
        """
        self.plan = plan
        self.slots_left = slots
        names = (
            [getattr(self.trainer.model, "main_input_name", "input_ids"), "attention_mask"] if plan.has_tokens else []
        )
        self.empty = {name: torch.zeros((0, 0), dtype=torch.long) for name in names}
        return [self.empty] * (slots - len(plan.batches)) + [batch.data for batch in plan.batches]

    def run(self, original: StepFunction, model: nn.Module) -> torch.Tensor:
        """Run the next slot, and return its part of the logged loss. The last slot of a step is collective."""
        plan = self.plan
        index = len(self.plan.batches) - self.slots_left
        self.slots_left -= 1
        self.is_empty_slot = index < len(plan.batches) - plan.passes
        is_last = index == len(plan.batches) - 1
        nothing = torch.zeros((), device=self.trainer.args.device)
        if self.is_empty_slot:
            return nothing
        if index == 0 and self._may_repeat:
            del self._restore_buffers  # so that there are never two copies
            self._restore_buffers = self._buffers.snapshot()
        # A sharded model's gradients cannot be dropped afterwards, so its batches must never give NaN.
        if index < 0 or (self.strategy.is_sharded and plan.labels and not plan.batches[index].labels):
            self._run_stand_in(original, model, is_last)
            return nothing
        attempt = functools.partial(self._attempt, original, model, index, is_last)
        return self._splitter.run(plan.batches[index], attempt)

    def _run_stand_in(self, original: StepFunction, model: nn.Module, is_last: bool) -> None:
        """Run a batch at weight zero, so that this rank takes part in any collective that a batch runs."""
        batch = self.plan.stand_in
        assert batch is not None
        restore = self._buffers.snapshot()

        def attempt(limit: int | None, is_repeat: bool) -> None:
            piece, *_ = self._batches.meter.split(batch, limit, self._batches.data.reader.collate)
            with RandomState.preserved(self.trainer.args.device):
                _MicroStep(self, piece, Pass(is_last, may_overlap=False, has_weight=False), None).run(original, model)

        self._splitter.run(batch, attempt)
        restore()

    def _attempt(
        self, original: StepFunction, model: nn.Module, index: int, is_last: bool, limit: int | None, is_repeat: bool
    ) -> torch.Tensor:
        plan = self.plan
        meter = self._batches.meter
        collate = self._batches.data.reader.collate
        if is_repeat:  # the failed pass may have left part of a gradient, so this rank's share begins again
            for parameter in self.strategy.parameters():
                parameter.grad = None
            self._restore_buffers()
        loss = torch.zeros((), device=self.trainer.args.device)
        # If pieces may be needed, nothing is sent during backward, so that a rank can start again by itself.
        may_overlap = plan.is_even and not self._may_repeat
        for number in range(0 if is_repeat else index, index + 1):
            whole = plan.batches[number]
            parts = by_length.cut(self.trainer, whole, meter) if self.cuts_by_length else [whole]
            pieces = [piece for part in parts for piece in meter.split(part, limit, collate)]
            for piece in pieces:
                ends_step = is_last and number == index and piece is pieces[-1]
                what = Pass(ends_step, may_overlap, bool(piece.labels or not plan.labels))
                probe = LossProbe.if_needed(self.trainer, piece, lacks_labels=not what.has_weight)
                with self._splitter.guard(piece is not pieces[-1]):
                    part = _MicroStep(self, piece, what, probe).run(original, model)
                loss = loss + part if number == index and what.has_weight else loss
        return loss

    def on_device(self, batch: MicroBatch) -> object:
        """Return the batch as accelerate's loader would have. User code may pop from it, and we may need it again."""
        if self._batches.data.moves_to_device:
            non_blocking = self.trainer.accelerator.non_blocking
            return send_to_device(batch.data, self.trainer.args.device, non_blocking=non_blocking)
        return copy.copy(batch.data) if isinstance(batch.data, dict) else batch.data


class _MicroStep:
    """Forward and backward for one batch, or one piece of it."""

    def __init__(self, step: Step, batch: MicroBatch, what: Pass, probe: LossProbe | None) -> None:
        self._step = step
        self._batch = batch
        self._what = what
        self._probe = probe
        self._trainer = step.trainer
        self._plan = step.plan
        self._group = step.job.group
        self._thread = threading.get_ident()
        self._stock_passes: int | None = None
        self._reached_stock = False
        self._in_backward = False

    @property
    def _share(self) -> float:
        """The batch's part of the global batch, times the number of ranks, by which DDP and Trainer's log divide."""
        if not self._what.has_weight:
            return 0.0
        by_row = self._step.session.loss_is_by_row or not self._plan.labels
        return self._batch.weight(by_row) * self._group.size / (self._plan.rows if by_row else self._plan.labels)

    def run(self, original: StepFunction, model: nn.Module) -> torch.Tensor:
        trainer = self._trainer
        step = self._step
        passes = self._plan.passes
        self._collectives = self._group.collectives_started()
        with step.strategy.micro_batch(self._what), Patcher() as patcher:
            patcher.set(trainer.args, "average_tokens_across_devices", False)
            patcher.set(step.session, "stock_step", self._stock_step)
            patcher.expect(torch.autograd, "backward", self.backward)
            if step.cuts_by_length and self._what.has_weight:
                by_length.add_only_used_rows(trainer.model, patcher)
            trainer.current_gradient_accumulation_steps = passes
            inputs = step.on_device(self._batch)
            patcher.enter_context(self._probe or nullcontext())
            self._count = self._num_items(passes)
            loss = original(model, inputs, self._count)
        step.job.check()  # after an abort, NCCL leaves rubbish in the gradients
        if self._reached_stock:
            contract.require_called(contract.Feature.TRAINING, patcher.awaited)
        else:
            loss = loss * (self._share * passes)
        if step.job.rank == 0 and passes * self._group.size > 1:
            self._note_limits()
        return loss.detach().float().to(trainer.args.device)

    def _stock_step(
        self,
        stock: Callable[..., torch.Tensor],
        model: nn.Module,
        inputs: object,
        num_items_in_batch: torch.Tensor | None = None,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """Surround Trainer's own training_step, which is told that this batch is the whole step.

        A subclass may pass another count than it was given. That one is taken to be right for one process.
        """
        trainer = self._trainer
        counted = self._batch.num_items is not None
        is_ours = num_items_in_batch is self._count
        passes = 1 if is_ours and not internals.loss_is_already_scaled(trainer, counted) else self._plan.passes
        self._reached_stock = True
        self._stock_passes = passes
        trainer.current_gradient_accumulation_steps = passes
        try:
            with Patcher() as patcher:
                internals.keep_accelerate_from_dividing(trainer, patcher)
                if (
                    is_ours
                    and internals.loss_must_scale_itself(trainer, counted)
                    and not models.has_stock_loss(trainer)
                ):
                    patcher.apply(trainer, "compute_loss", self.compute_loss)
                loss = stock(model, inputs, self._num_items(passes) if is_ours else num_items_in_batch, *args, **kwargs)
        finally:
            self._stock_passes = None
            trainer.current_gradient_accumulation_steps = self._plan.passes
        if is_ours:
            self._note_difference(loss, passes)
        return loss * (self._share * passes)

    def compute_loss(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Trainer will not divide this loss by the accumulation steps, so it may do so itself."""
        with Patcher() as patcher:
            patcher.set(self._trainer.args, "gradient_accumulation_steps", 1)
            return original(*args, **kwargs)

    def backward(
        self,
        original: Callable[..., None],
        tensors: torch.Tensor | Sequence[torch.Tensor],
        *args: object,
        **kwargs: object,
    ) -> None:
        roots = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        step = self._step
        is_inner = self._in_backward or threading.get_ident() != self._thread  # as in reentrant checkpointing
        if is_inner or _leaves_out_parameters(kwargs.get("inputs")) or graph.ends_at_activations(roots):
            original(tensors, *args, **kwargs)
            return
        if self._probe:
            self._what.has_weight |= self._probe.conclude(roots[0])
            self._probe = None
        if not step.strategy.has_sent_gradients:
            started = self._group.collectives_started() != self._collectives
            step.session.runs_collectives = started or bool(step.session.runs_collectives)
        # A subclass's own passes are taken to be right for one process and equal batches.
        scale = self._share * (self._stock_passes or self._plan.passes)
        if scale != 1:
            with torch.enable_grad():
                roots = [root * scale for root in roots]
        self._in_backward = True
        try:
            step.strategy.backward(lambda: original(roots, *args, **kwargs), roots, self._stock_passes is not None)
        finally:
            self._in_backward = False

    def _num_items(self, passes: int) -> torch.Tensor | None:
        """In float64, dividing by the batch's count and multiplying by its share rounds as one division would."""
        if self._batch.num_items is None:
            return None
        device = self._trainer.args.device
        dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        return torch.full((), max(self._batch.num_items, 1) * passes, dtype=dtype, device=device)

    def _note_limits(self) -> None:
        name = type(self._trainer).__name__
        if not self._reached_stock:
            say_once(
                f"{name}.training_step does not call Trainer's. Ranks stay in step and batches are weighted by size, "
                "but dividing the loss by the accumulation steps is left to it, and cannot be guaranteed."
            )
        elif models.overrides(self._trainer, "compute_loss"):
            say_once(
                f"{name} has its own compute_loss, which is taken to be a mean over the batch's rows or tokens. If it "
                "is not (class weights, in-batch negatives), the same result on any number of ranks cannot be "
                "guaranteed.",
                logging.INFO,
            )

    def _note_difference(self, loss: torch.Tensor, passes: int) -> None:
        is_alone = self._plan.passes * self._group.size == 1
        if self._step.job.rank or is_alone or passes > 1 or loss.dtype == torch.float64:  # float64: it used the count
            return
        # A language model's fused loss, such as Unsloth's, uses the count and still returns float32.
        if self._batch.num_items is not None and models.label_kind(self._trainer) != "shifted":
            say_once(
                "This model accepts num_items_in_batch but its loss does not use it, so stock Trainer would multiply "
                "the loss and gradients by the ranks and accumulation steps. Here the loss scale is that of one mean "
                "over the global batch."
            )
        elif (
            self._batch.num_items is None
            and abs(self._share * self._plan.passes - 1) > 1e-9
            and not self._step.session.most_rows.get("train")
        ):
            say_once(
                "Batches differ in their number of rows or tokens, and are weighted by it. Stock Trainer would give "
                "each the same weight.",
                logging.INFO,
            )


def _leaves_out_parameters(inputs: object) -> bool:
    wanted = inputs if isinstance(inputs, list | tuple) else [inputs]
    return inputs is not None and not any(isinstance(each, nn.Parameter) for each in wanted)
