"""The training data, step by step: who has how many batches, and when an epoch is over.

Trainer gets a `Handle` in place of the loader and asks `Feed.take` for each step's batches. The counts for the next
step travel with the present step's decisions, so that a plain step costs one small collective.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from hf_ddp_ext.bridge import loaders
from hf_ddp_ext.bridge import trainer as inside
from hf_ddp_ext.bridge.loaders import Sharing
from hf_ddp_ext.lockstep import batches, session
from hf_ddp_ext.lockstep.bookmark import Bookmark, RandomState
from hf_ddp_ext.lockstep.sources import Source
from hf_ddp_ext.log import say_once
from hf_ddp_ext.watch.job import Job


class Idle(dict[str, Any]):
    """Fills a slot in which this rank has no batch. To Trainer's token and FLOP counters it is an empty batch."""

    stand_in: Any = None
    """A batch to run and discard, when the other ranks' batches run collectives of their own."""


class Offer(NamedTuple):
    """What one rank has read for the next step."""

    batches: int
    weight: int
    rows: int
    talks: bool
    has_stand_in: bool
    has_tokens: bool


@dataclass
class Plan:
    slots: list[Any]
    turns: int
    """The most batches that any rank has."""
    weight: int
    rows: int
    first_busy: int
    is_even: bool


class Handle:
    """What Trainer sees of the data: the longest rank's length."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self.dataset, self._loader, self.length = loaders.dataset_of(loader), loader, length

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the training data has no length")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader


class Feed:
    def __init__(self, trainer: Any, job: Job, prepared: Any, source: Source) -> None:
        self._trainer, self._job, self._prepared, self.source = trainer, job, prepared, source
        self._accumulation = trainer.args.gradient_accumulation_steps
        self._labels = inside.label_kind(trainer)
        self._may_talk = session.may_talk(trainer)
        self._own_length = source.length()
        trusted = loaders.length_is_exact(source.loader) and source.sharing in (Sharing.OWN, Sharing.SPLIT)
        self._indexed = trusted
        known = job.group.exchange("the length of the data", [self._own_length, trusted or source.loader == []])
        lengths = [length for length, _ in known if length is not None]
        self.exact = all(is_exact for _, is_exact in known)
        if self.exact and not max(lengths):
            raise ValueError("No rank has a training batch. Check train_dataset, and dataloader_drop_last.")
        by_epochs = trainer.args.max_steps <= 0
        self.length = max(1, *lengths) if lengths and (by_epochs or len(lengths) == len(known)) else None
        self._stated_length = self.length
        self.handle = Handle(source.loader, self.length)
        self._estimated = by_epochs and not self.exact

        self.epoch, self.steps_done = -1, 0
        self.plan = Plan([], 0, 0, 0, 0, True)
        self._iterator: Iterator[Any] | None = None
        self._read: list[Any] | None = None
        self._offers: list[Offer] | None = None
        self._stand_in: Any = None
        self._resume: tuple[Bookmark, Callable[[], None]] | None = None
        self._opened_with: RandomState | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self.length is None else math.ceil(self.length / self._accumulation)

    @property
    def epoch_is_over(self) -> bool:
        if self._offers is not None:
            return not any(offer.batches for offer in self._offers)
        return self.exact and self.steps_done == self.steps_per_epoch

    @property
    def is_in_last_epoch(self) -> bool:
        """Only where Trainer, which was told of endless epochs, cannot know."""
        return bool(self._estimated and self.epoch + 1 >= self._trainer.args.num_train_epochs)

    def total_steps(self, planned: int) -> int:
        """Trainer's number of steps, unless an earlier job has corrected the length that it rests on."""
        if not self._estimated or self.length == self._stated_length:
            return planned
        return math.ceil(self._trainer.args.num_train_epochs * (self.steps_per_epoch or 1))

    def epochs_done(self) -> float:
        length = self.length or self._trainer.state.max_steps * self._accumulation
        return float(self.epoch + min(1.0, self.steps_done * self._accumulation / length))

    def measure(self, batch: Any) -> tuple[int | None, int]:
        """The batch's num_items_in_batch, if Trainer would pass one, and its weight in the loss."""
        count = inside.count_items(self._trainer, batch) if isinstance(batch, Mapping) else None
        weight = batches.targets(batch, self._labels) if count is None or self._labels == "unaligned" else count
        return count, max(batches.rows(batch), 1) if weight is None else weight

    # Epochs and resuming.

    def resume(self, saved: Bookmark | None, step: int, skip_data: bool, restore: Callable[[], None]) -> None:
        """Go on from a checkpoint. `restore` runs when the loader is back where it was."""
        mark = saved or Bookmark()
        if self.exact or saved is None:
            mark.epoch, mark.steps_done = divmod(step, self.steps_per_epoch or inside.ENDLESS_STEPS)
        elif self._estimated and mark.length:
            self.length = mark.length
        if not skip_data:
            mark.steps_done = 0
        self._resume = (mark, restore)

    def bookmark(self) -> Bookmark | None:
        """None if the step number says it all, as it does for stock Trainer."""
        if self.exact and self._opened_with is None:
            return None
        now = RandomState.capture(loaders.generators_of(self.source.loader))
        random = now if self.exact and self.epoch_is_over else self._opened_with
        return Bookmark(self.epoch, self.steps_done, self.length, random)

    def begin_epoch(self) -> None:
        self.epoch = self._resume[0].epoch if self._resume and self.epoch < 0 else self.epoch + 1
        self.steps_done, self._iterator, self._read, self._offers = 0, None, None, None

    def _open(self, skip: int = 0) -> None:
        source = self.source
        loaders.set_epoch(self._prepared, self.epoch)
        if source.sharing is not Sharing.SPLIT:  # its order may come from any random generator
            self._opened_with = RandomState.capture(loaders.generators_of(source.loader))
        count = skip * self._accumulation
        self.steps_done = skip
        if self._indexed and self._own_length is not None:
            # Asking for more than there is would move a sampler's generator, which stock does not do.
            if count and not loaders.generators_of(source.loader):
                rest = loaders.skipping(self._trainer, source.loader, count)
                loaders.set_epoch(rest, self.epoch)  # older versions of accelerate start it at epoch 0
                self._iterator = islice(rest, max(0, self._own_length - count))
                return
            self._iterator = islice(source.loader, self._own_length)
        else:
            self._iterator = source.open()
        for _ in islice(self._iterator, count * (source.ranks if source.dispatched else 1)):
            self._job.progress()

    def _open_resumed(self, mark: Bookmark, restore: Callable[[], None]) -> None:
        generators = loaders.generators_of(self.source.loader)
        if mark.random:
            mark.random.restore(generators)
        if mark.steps_done:
            self._open(skip=mark.steps_done)
            self._look_ahead()
            if not self.epoch_is_over:
                restore()
                return
            self.begin_epoch()
        restore()
        self._open()

    # Steps.

    def offer(self, read_ahead: bool) -> Offer | None:
        """What this rank has for the next step, if it has read that or is allowed to now. Not collective."""
        if self._iterator is None or (self._read is None and not read_ahead):
            return None
        if self._read is None:
            self._job.position.mark("data loading")
            readers = self.source.ranks if self.source.dispatched else 1
            self._read = list(islice(self._iterator, self._accumulation * readers))
        read, talks = self._read, session.of(self._trainer).talks
        main_input = getattr(self._trainer.model, "main_input_name", "input_ids")
        return Offer(
            batches=len(read),
            weight=sum(self.measure(batch)[1] for batch in read),
            rows=sum(map(batches.rows, read)),
            talks=self._may_talk if talks is None else talks,
            has_stand_in=self._stand_in is not None,
            has_tokens=any(isinstance(batch, Mapping) and main_input in batch for batch in read),
        )

    def accept(self, offers: list[Any]) -> None:
        if all(offers):
            self._offers = [Offer(*offer) for offer in offers]

    def _look_ahead(self) -> None:
        if self._offers is None:
            self.accept(self._job.group.exchange("the next batch", list(self.offer(read_ahead=True) or ())))

    def take(self, slots: int) -> list[Any]:
        """Collective: the next step's batches, filled up to `slots`. Empty when no rank has any."""
        if self._iterator is None:
            resume, self._resume = self._resume, None
            self._open_resumed(*resume) if resume else self._open()
        self._look_ahead()
        if self.epoch_is_over:
            return []
        assert self._offers is not None and self._read is not None
        group, offers = self._job.group, self._offers
        own = self.source.deal(group, self._read)
        counts = [offer.batches for offer in offers]
        if self.source.dispatched:
            counts = [len(range(rank, counts[0], group.size)) for rank in range(group.size)]
        turns, first_busy = max(counts), next(rank for rank, count in enumerate(counts) if count)

        self._stand_in = own[-1] if own else self._stand_in
        idle = [self._idle(any(offer.has_tokens for offer in offers)) for _ in range(slots - len(own))]
        # A rank that has seen a batch knows better than one that can only guess.
        informed = [offer.talks for offer in offers if offer.has_stand_in] or [offer.talks for offer in offers]
        if min(counts) < turns and any(informed):
            if any(not count and not offer.has_stand_in for count, offer in zip(counts, offers, strict=True)):
                self._stand_in = group.share("a stand-in batch", self._stand_in, first_busy)
            for slot in idle[slots - turns :]:
                slot.stand_in = self._stand_in
        weight, rows = sum(offer.weight for offer in offers), sum(offer.rows for offer in offers)
        self.plan = Plan(idle + own, turns, weight, rows, first_busy, min(counts) == turns)
        self._read = self._offers = None
        self.steps_done += 1
        return self.plan.slots

    def _idle(self, with_tokens: bool) -> Idle:
        names = (getattr(self._trainer.model, "main_input_name", "input_ids"), "attention_mask")
        return Idle({name: torch.zeros((0, 0), dtype=torch.long) for name in names if with_tokens})

    def correct_length(self) -> None:
        """Collective, when training by epochs on a length that may be wrong: follow the data that really comes."""
        if not self._estimated:
            return
        self._look_ahead()
        stated = self.steps_per_epoch or 1
        steps = self.steps_done if self.epoch_is_over else max(stated, self.steps_done + 1)
        if steps != stated:
            self.length = steps * self._accumulation
            if self._job.group.rank == 0:
                say_once(
                    "The training loader's len() is not the number of batches that it yields. Every batch is used, "
                    "and the step count and schedule are corrected from here on. Fix __len__, or set max_steps, to "
                    "have the right schedule from the first step."
                )
        state = self._trainer.state
        total = (
            state.global_step - self.steps_done + math.ceil((self._trainer.args.num_train_epochs - self.epoch) * steps)
        )
        if total != state.max_steps:
            inside.stretch_schedule(self._trainer, total)
