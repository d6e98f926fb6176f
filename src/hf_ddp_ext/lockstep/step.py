"""One optimizer step's batches, weighted so that the gradient is that of one process on the global batch.

Each piece of a batch is given its own count as `num_items_in_batch`. Its loss is then its own mean, whether the
model uses that argument or ignores it, and is scaled by the piece's share of the global batch.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.hooks import Hooks
from hf_ddp_ext.lockstep import batches, memory, session
from hf_ddp_ext.lockstep.buffers import Buffers
from hf_ddp_ext.lockstep.feed import Feed, Idle, Plan
from hf_ddp_ext.lockstep.gradients import Gradients
from hf_ddp_ext.log import say_once
from hf_ddp_ext.watch.job import Job

StepFunction = Callable[..., torch.Tensor]


class Step:
    def __init__(self, trainer: Any, job: Job, feed: Feed, hooks: Hooks, merged_from: int | None) -> None:
        self._trainer, self._job, self._feed = trainer, job, feed
        self._session = session.of(trainer)
        self._merged_from = merged_from
        self._buffers = Buffers(trainer.model)
        self._gradients = None
        if job.group.size > 1:
            self._gradients = Gradients(trainer.model, job.group, trainer.args.ddp_bucket_cap_mb)
            hooks.callback(self._gradients.close)
        self._has_own_step = not inside.stock_step(trainer)
        self._has_own_loss = inside.overrides(trainer, "compute_loss")
        self._plan: Plan | None = None
        self._done: list[Any] = []
        self._restore_buffers: Callable[[], None] = lambda: None

    def __call__(self, original: StepFunction, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Stands in for training_step. The call for a step's last batch is collective."""
        plan = self._feed.plan
        if plan is not self._plan:
            self._plan, self._slot, self._done = plan, 0, []
            if self._gradients:
                self._gradients.begin_step()
            if self._can_split:
                self._restore_buffers = self._buffers.snapshot()
        self._slot += 1
        last = self._slot == len(plan.slots)
        run = functools.partial(self._run, original, model, plan)
        if isinstance(inputs, Idle):
            loss = self._idle(run, model, inputs)
        else:
            loss = self._work(run, model, inputs, overlap=last and plan.is_even and not self._can_split)
        if last and self._gradients:
            changed = self._trainer.args.ddp_broadcast_buffers is not False and self._buffers.may_have_changed()
            if self._gradients.finish(changed):
                self._buffers.assign(self._job.group.share("the buffers", self._buffers.tensors(), plan.first_busy))
        return loss

    @property
    def _can_split(self) -> bool:
        return bool(self._trainer.args.auto_find_batch_size or self._merged_from)

    def _idle(self, run: Callable[..., torch.Tensor], model: Any, slot: Idle) -> torch.Tensor:
        """Idle slots come before a rank's real ones, so there is no gradient yet to lose."""
        trainer = self._trainer
        nothing = torch.zeros((), device=trainer.args.device)
        if slot.stand_in is not None:
            restore = self._buffers.snapshot()
            run(slot.stand_in, overlap=False)
            model.zero_grad()
            restore()
        elif trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler.scale(nothing)  # it sets itself up on first use
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        return nothing

    def _work(self, run: Callable[..., torch.Tensor], model: Any, batch: Any, overlap: bool) -> torch.Tensor:
        """No bucket leaves early when batches may be split, so a rank can start its share again by itself."""
        known = self._session.train_rows

        def attempt(limit: int | None) -> torch.Tensor:
            if limit != known:
                model.zero_grad()
                self._restore_buffers()
                for earlier in self._done:
                    for piece in batches.split(earlier, limit):
                        run(piece, overlap=False)
            pieces = batches.split(batch, limit)
            loss = run(pieces[0], overlap)
            if len(pieces) > 1 and self._session.talks:
                raise torch.OutOfMemoryError("the whole batch did not fit")
            return sum((run(piece, overlap=False) for piece in pieces[1:]), loss)

        def refusal(size: int) -> str | None:
            if self._merged_from and size > self._merged_from:
                return None  # undoing our own merge needs no permission
            return memory.refusal(self._trainer, bool(self._session.talks))

        loss, self._session.train_rows = memory.run_in_pieces(
            self._trainer, self._job, "train", batch, known, attempt, refusal
        )
        self._done.append(batch)
        return loss

    def _run(self, original: StepFunction, model: Any, plan: Plan, piece: Any, overlap: bool) -> torch.Tensor:
        """Forward and backward for one piece. Returns its part of the logged loss, which Trainer averages by rank."""
        trainer, group = self._trainer, self._job.group
        count, weight = self._feed.measure(piece)
        share = weight / plan.weight if plan.weight else batches.rows(piece) / max(plan.rows, 1)
        reached = in_stock = False

        def stock(step: StepFunction, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
            nonlocal reached, in_stock
            reached = in_stock = True
            turns = plan.turns if inside.loss_is_already_scaled(trainer, count is not None) else 1
            inside.set_accumulation(trainer, turns)
            with Hooks() as hooks:
                hooks.around(trainer.accelerator, "backward", lambda go, loss, **kw: go(loss * (share * turns), **kw))
                loss = step(model, inputs, self._as_count(count, turns))
            in_stock = False
            self._note_difference(plan, loss, count, share, turns)
            return loss * (share * turns * group.size)

        # A subclass's own backward passes are taken to be right for one process and equal batches.
        foreign_share = share * plan.turns
        before = self._foreign_collectives()
        with Hooks() as hooks:
            hooks.set(trainer.args, "average_tokens_across_devices", False)
            hooks.set(self._session, "step", stock)
            if self._has_own_step and foreign_share != 1:
                for parameter in trainer.model.parameters():
                    if parameter.requires_grad:
                        hooks.callback(
                            parameter.register_hook(lambda g: None if in_stock else g * foreign_share).remove
                        )
            if self._gradients:
                self._gradients.begin_pass(overlap)
            inside.set_accumulation(trainer, plan.turns)
            try:
                loss = original(model, piece, self._as_count(count, plan.turns))
                self._session.talks = bool(self._session.talks)
            finally:
                if self._foreign_collectives() != before:
                    self._session.talks = True
        if not reached:
            loss = loss * (foreign_share * group.size)
        if self._job.rank == 0 and plan.turns * group.size > 1:
            self._note_limits(reached)
        if not share:
            loss = torch.zeros(())  # the mean over no labels is NaN, and adds nothing
        return loss.detach().float().to(trainer.args.device)

    def _note_limits(self, reached_stock: bool) -> None:
        name = type(self._trainer).__name__
        if not reached_stock:
            say_once(
                f"{name}.training_step does not call Trainer's. Ranks stay in step and batches are weighted by size, "
                "but dividing the loss by the accumulation steps is left to it, and cannot be guaranteed."
            )
        elif self._has_own_loss:
            say_once(
                f"{name} has its own compute_loss, which is taken to be a mean over the batch's rows or tokens. If it "
                "is not (class weights, in-batch negatives), the same result on any number of ranks cannot be "
                "guaranteed.",
                logging.INFO,
            )

    def _foreign_collectives(self) -> int:
        return (self._job.group.collectives_started() or 0) - (self._gradients.launched if self._gradients else 0)

    def _as_count(self, count: int | None, turns: int) -> torch.Tensor | None:
        """In float64, dividing by the piece's count and multiplying by its share rounds as one division would."""
        if count is None:
            return None
        device = self._trainer.args.device
        dtype = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
        return torch.tensor(max(count, 1) * turns, dtype=dtype, device=device)

    def _note_difference(self, plan: Plan, loss: torch.Tensor, count: int | None, share: float, turns: int) -> None:
        parts = plan.turns * self._job.group.size
        if self._job.rank or parts == 1 or turns > 1 or loss.dtype == torch.float64:  # float64: it used the count
            return
        if count is not None:
            say_once(
                "This model accepts num_items_in_batch but its loss does not use it, so stock Trainer would multiply "
                "the loss and gradients by the ranks and accumulation steps. Here the loss scale is that of one mean "
                "over the global batch.",
                logging.WARNING,
            )
        elif abs(share * parts - 1) > 1e-9 and not self._session.train_rows:
            say_once(
                "Batches differ in their number of rows or tokens, and are weighted by it. Stock Trainer would give "
                "each the same weight.",
                logging.INFO,
            )
