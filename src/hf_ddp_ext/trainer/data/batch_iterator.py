"""The training data, step by step: who has how many batches, and when an epoch is over.

Trainer gets a `LoaderView` in place of its loader, and asks `BatchIterator.next_step` for each step's batches.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers import Trainer

from hf_ddp_ext.log import say_once
from hf_ddp_ext.monitor.job import Job
from hf_ddp_ext.trainer.checkpoint.resume_state import ResumeState
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data import reading
from hf_ddp_ext.trainer.data.batches import BatchMeter, MicroBatch
from hf_ddp_ext.trainer.data.train_data import TrainData
from hf_ddp_ext.trainer.session import TrainerSession


class BatchSummary(NamedTuple):
    """What one rank tells the others about its batches for a step."""

    batches: int
    rows: int
    labels: int
    unlabelled: int
    """How many of the batches have no label to learn from."""
    has_stand_in: bool
    has_tokens: bool
    has_more: bool
    loss_is_by_row: bool


@dataclass
class StepPlan:
    """One optimizer step: this rank's batches, and the totals over all ranks."""

    batches: list[MicroBatch]
    passes: int
    """The most batches that any rank has. A rank with fewer runs `stand_in` first, to make up the number."""
    stand_in: MicroBatch | None
    rows: int
    labels: int
    first_busy: int
    """The lowest rank that has a batch."""
    is_even: bool
    """Every rank has `passes` batches, and all of them have labels."""
    has_tokens: bool


class LoaderView:
    """What Trainer sees of the data: the user's loader, with the longest rank's length."""

    def __init__(self, loader: Loader, length: int | None) -> None:
        self.dataset = loaders.dataset_of(loader)
        self._loader = loader
        self.length = length

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the training data has no length")
        return self.length

    def __iter__(self) -> Iterator[object]:
        yield from self._loader


class BatchIterator:
    """Takes all ranks through their data in step. Building it is collective."""

    def __init__(self, trainer: Trainer, job: Job, data: TrainData) -> None:
        self._trainer = trainer
        self._job = job
        self.data = data
        self._session = TrainerSession.of(trainer)
        self.meter = BatchMeter(trainer, training=True)
        self._accumulation = trainer.args.gradient_accumulation_steps
        known = job.group.all_gather_object("the length of the data", (data.length, data.is_exact))
        lengths = [length for length, _ in known if length is not None]
        self.is_exact = all(is_exact for _, is_exact in known)
        if self.is_exact and not max(lengths):
            raise ValueError("No rank has a training batch. Check train_dataset, and dataloader_drop_last.")
        self._by_epochs = trainer.args.max_steps <= 0
        self._length = max(1, *lengths) if lengths and (self._by_epochs or len(lengths) == len(known)) else None
        self.view = LoaderView(data.reader.loader, self._length)

        self.epoch = -1
        self._steps_done = 0
        self._rows_done = 0
        self._epoch_steps = self.steps_per_epoch
        self._is_open = False
        self._ran_out = False
        self._dealt_again = False
        self._stand_in: MicroBatch | None = None
        self._resume: tuple[ResumeState, Callable[[bool], None]] | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self._length is None else math.ceil(self._length / self._accumulation)

    @property
    def epoch_is_over(self) -> bool:
        return self._ran_out or (self.is_exact and self._steps_done == self._epoch_steps)

    def can_deal_again(self) -> bool:
        return self.data.can_deal_again()

    def total_steps(self, step: int) -> int:
        """Return the step at which training ends, as far as is known at `step`."""
        args = self._trainer.args
        full = self.steps_per_epoch or 1
        if not self._by_epochs:
            return int(args.max_steps)
        epoch_began = step - self._steps_done + (self._epoch_steps or full) - full
        return int(epoch_began + math.ceil(args.num_train_epochs * full) - max(self.epoch, 0) * full)

    def epochs_done(self) -> float:
        length = self._length or self._trainer.state.max_steps * self._accumulation
        if self._dealt_again and self._epoch_steps:
            length = self._epoch_steps * self._accumulation
        return float(self.epoch + min(1.0, self._steps_done * self._accumulation / length))

    def begin_epoch(self) -> None:
        if self._resume and self._resume[0].epoch_is_over:  # it must end before callbacks hear of the next one
            self.data.replay_earlier_epochs(self._resume[0])
            self._resume[1](True)
            self._resume = None
        if self._resume is None:
            self.epoch = self.epoch + 1
            self._steps_done = 0
            self._rows_done = 0
            self._epoch_steps = self.steps_per_epoch
            self._is_open = False
            self._ran_out = False
            self._dealt_again = False

    def next_step(self) -> StepPlan | None:
        """Collective: read the next step's batches. Return None, on all ranks, when no rank has any."""
        if (changed := self._trainer.args.gradient_accumulation_steps) != self._accumulation:
            raise ValueError(
                f"gradient_accumulation_steps was changed from {self._accumulation} to {changed} after the steps had "
                "been planned. Set it before train(). To change it on the way, stop, and resume from a checkpoint."
            )
        if self._resume:
            return self._first_step_after_resume(*self._resume)
        if not self._is_open:
            self._is_open = True
            self.data.open(self.epoch)
        return None if self.epoch_is_over else self._read_step()

    def _read_step(self) -> StepPlan | None:
        group = self._job.group
        data = self.data
        read = reading.measured(data.read(self._accumulation), self.meter)
        may_be_miscounted = self._by_epochs and not self.is_exact and self._steps_done + 1 >= (self._epoch_steps or 0)
        has_more = bool(read) and may_be_miscounted and data.has_more()
        own = data.reader.deal(read)
        if labelled := [batch for batch in own if batch.labels]:
            self._stand_in = replace(labelled[-1], data=copy.copy(labelled[-1].data))
        main_input = getattr(self._trainer.model, "main_input_name", "input_ids")
        summary = BatchSummary(
            batches=len(own),
            rows=sum(batch.rows for batch in own),
            labels=sum(batch.labels for batch in own),
            unlabelled=len(own) - len(labelled),
            has_stand_in=self._stand_in is not None,
            has_tokens=any(isinstance(batch.data, Mapping) and main_input in batch.data for batch in own),
            has_more=has_more,
            loss_is_by_row=bool(self._session.loss_is_by_row),
        )
        ranks = list(map(BatchSummary._make, group.all_gather_object("the next batch", list(summary))))
        if any(each.loss_is_by_row for each in ranks):  # a rank's own batches may never show it
            self._session.loss_is_by_row = True
        passes = max(each.batches for each in ranks)
        if passes:
            self._steps_done += 1
        self._ran_out = not passes
        if self._by_epochs and not self.is_exact and (may_be_miscounted or not passes):
            self._correct_length(self._steps_done + any(each.has_more for each in ranks))
        if not passes:
            return None
        self._rows_done += sum(each.rows for each in ranks)
        first_busy = next(rank for rank, each in enumerate(ranks) if each.batches)
        needy = [each for each in ranks if each.batches < passes or each.unlabelled]
        if not all(each.has_stand_in for each in needy):
            source = next((rank for rank, each in enumerate(ranks) if each.has_stand_in), first_busy)
            self._stand_in = reading.borrow(group, self._stand_in or (own[0] if own else None), source)
        rows = sum(each.rows for each in ranks)
        labels = sum(each.labels for each in ranks)
        has_tokens = any(each.has_tokens for each in ranks)
        return StepPlan(own, passes, self._stand_in, rows, labels, first_busy, not needy, has_tokens)

    def _correct_length(self, steps: int) -> None:
        """Follow the data that really comes, when training by epochs on a length that may be wrong."""
        if steps == self._epoch_steps or not steps:
            return
        self._epoch_steps = steps
        if not self._dealt_again:
            self._length = steps * self._accumulation
        step = self._trainer.state.global_step + (0 if self._ran_out else 1)
        corrected = internals.stretch_schedule(self._trainer, self.total_steps(step))
        if self._job.group.rank == 0:
            schedule = "and the schedule are" if corrected else "is"
            say_once(
                "The training loader's len() is not the number of batches that it yields. Every batch is used, and "
                f"the step count {schedule} corrected from here on. Fix __len__, or set max_steps, to have the right "
                "count from the first step."
            )

    # Saving and resuming.

    def state_dict(self) -> dict[str, Any]:
        """Collective: return this rank's place in the data."""
        if self._resume:  # nothing has been read since
            return dict(vars(self._resume[0]))
        if not self._is_open:
            return {}
        place = {"epoch": self.epoch, "steps_done": self._steps_done, "rows_done": self._rows_done}
        epoch = {"length": self._length, "epoch_is_over": self.epoch_is_over}
        return place | epoch | self.data.state_dict(self.epoch, self.epoch_is_over)

    def can_go_on_from(self, saved: ResumeState | None) -> bool:
        """Collective: tell whether the rest of the saved epoch can be read with this run's ranks and batches."""
        if saved is None or self.data.can_deal_again():
            return True
        return not self._job.group.any("the place to resume from", [saved.layout != self.data.layout])[0]

    def resume(self, saved: ResumeState | None, step: int, skip_data: bool, restore: Callable[[bool], None]) -> None:
        """Go on from a checkpoint.

        `restore` loads the random state and does what was pending. It may be called twice, and is told whether the
        saved epoch has turned out to be over.
        """
        state = saved or ResumeState()
        layout = self.data.layout
        if saved is None or (self.is_exact and state.layout is None):
            state.epoch, state.steps_done = divmod(step, self.steps_per_epoch or internals.ENDLESS_STEPS)
        elif self._by_epochs and not self.is_exact and state.length and state.layout in (None, layout):
            self._length = state.length
        if not skip_data and not state.epoch_is_over:
            state.steps_done = 0
            state.rows_done = 0
            state.random = None
            state.earlier_epochs = []
        self.epoch = state.epoch
        self._steps_done = state.steps_done
        self._rows_done = state.rows_done
        self._epoch_steps = state.steps_done if state.epoch_is_over else self.steps_per_epoch
        if state.layout and state.steps_done and not state.epoch_is_over:
            self._check_layout(state)
        self._resume = (state, restore)

    def _check_layout(self, state: ResumeState) -> None:
        data = self.data
        layout = self.data.layout
        if data.can_deal_again():
            in_place = state.rows_done == state.steps_done * layout.global_batch
            self._dealt_again = not (in_place and state.length_group in (None, data.length_group))
            if self._dealt_again and (rows := data.rows_in_epoch()) is not None:
                self._epoch_steps = state.steps_done + max(0, math.ceil((rows - state.rows_done) / layout.global_batch))
        elif not self.can_go_on_from(state):
            raise ValueError(
                f"The checkpoint was saved in the middle of an epoch with {state.layout}, and this run has {layout}. "
                "The ranks do not take their rows from one common order (the data is presharded, or has its own "
                "loader, batch sampler or several stream workers), so the rest of the epoch cannot be dealt out "
                "again. Resume as it was saved, or set ignore_data_skip=True to begin the epoch anew."
            )

    def _first_step_after_resume(self, state: ResumeState, restore: Callable[[bool], None]) -> StepPlan | None:
        data = self.data
        plan = None
        data.replay_earlier_epochs(state)
        if state.steps_done and not state.epoch_is_over:
            if self._dealt_again:
                data.deal_again(state)
            elif data.replay(state):
                restore(False)
            plan = self._read_step()
        if plan is None:
            restore(bool(state.steps_done))
            self._resume = None
            if state.steps_done:
                self.begin_epoch()
            return self.next_step()
        restore(False)
        self._resume = None
        self._is_open = True
        return plan
